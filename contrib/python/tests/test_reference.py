"""docs/python-reference.md lists exactly what the package has, with the right arguments."""

import inspect
import re
from pathlib import Path

import pytest

import mcax

PAGE = (Path(__file__).parents[3] / "docs/python-reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
CLASSES = ["Context", "Region", "Remote", "Transfer", "TransferQueue"]


def listed(section):
    """Returns what stands between backticks in the first column of the section's tables."""
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[section], re.M)
    return {entry for cell in cells for entry in re.findall(r"`(.*?)`", cell)}


def entry_for(name, value):
    """Returns a name with its arguments, as the page should have it."""
    if not (inspect.isfunction(value) or hasattr(value, "__match_args__")) or name.endswith("_async"):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])
    return name + str(bare).replace("source=0", "source=ANY_PEER").replace(str(mcax.EXACT_TAG), "EXACT_TAG")


@pytest.mark.parametrize("name", CLASSES)
def test_every_member_is_listed(ctx, name):
    region = ctx.register(bytes(1))
    instances = ctx, region, ctx.attach(region.key), ctx.transfer(), ctx.transfer_queue()
    kind, members = getattr(mcax, name), dir(instances[CLASSES.index(name)])
    expected = {entry_for(member, getattr(kind, member, None)) for member in members if not member.startswith("_")}
    assert listed(name) == expected | ({entry_for(name, kind.__init__)} if kind is mcax.Context else set())


def test_every_name_of_the_package_is_listed():
    assert sorted(name for name in vars(mcax) if not name.startswith("_")) == sorted(mcax.__all__)
    errors = {name for name in mcax.__all__ if name.endswith("Error")}
    values = {entry_for(name, getattr(mcax, name)) for name in set(mcax.__all__) - errors - set(CLASSES)}
    assert listed("Values") == values and {name for name in listed("Exceptions") if name.endswith("Error")} == errors
