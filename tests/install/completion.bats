#!/usr/bin/env bats
# The installed completion of the mcax command, by typing into interactive shells.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    set -o pipefail
    PATH=$MCAX_TEST_PREFIX/bin:$PATH
    mkdir "some folder" && touch "some file"
}

# typed KEYS: types into bash, and prints the words of the command line that results, with '|' between them.
typed() {
    # shellcheck disable=SC2016 # the other shell expands it
    printf '%b\n' '. "$MCAX_TEST_PREFIX/share/bash-completion/completions/mcax"' \
        'show() { local IFS="|"; echo "$*"; }' "$1\\001show " |
        TERM=xterm INPUTRC=/dev/null HISTFILE='' timeout 60 setsid --wait bash --norc -i 2>/dev/null
}

# offered LINE: prints every candidate for the line's last word, sorted, by way of readline's insert-completions.
offered() {
    local before
    before=$(wc -w <<<"${1}x")
    typed "$1\\033*" | tr '|' '\n' | tail -n "+$before" | sort
}

@test "bash completes commands and options" {
    [[ $(typed 'mcax ser\t--ke\t') == "mcax|serve|--keep" ]]
    [[ $(typed 'mcax --mca link_advertise a:1 --mca btl tcp fe\t') == *"|tcp|fetch" ]]
    [[ $(typed 'mcax --v\t') == "mcax|--version" ]]
    [[ $(typed 'mcax bench --quick band\t') == *"|bandwidth" ]]
    [[ $(typed 'mcax info --param bt\tsm\t--pars\t') == "mcax|info|--param|btl|smcuda|--parsable" ]]
    [[ $(typed 'mcax serve --outside-links sk\t') == *"|--outside-links|skip" ]]
    [[ $(typed 'mcax absent --\t') == "mcax|absent|--" ]]
    diff <(offered 'mcax ') <(sed -nE 's/^\| `mcax (\w+).*/\1/p' "$MCAX_TEST_SRCDIR/docs/command.md" | sort -u)
}

@test "bash offers each option that a command's usage names" {
    for command in info status serve fetch bench verify; do
        offered "mcax $command -" >options
        mcax "$command" --help | grep -E '^(Usage:|       mcax|  --)' | grep -oE -- '--[a-z-]+' >named
        run -1 grep -vxFf options named
    done
}

@test "bash completes the names and values of parameters, even of a component that is not selected" {
    diff <(MCAX_BTL=tcp offered 'mcax info --mca ') \
        <(mcax info --all --parsable | awk -F: '$4 == "param" { print $5 }' | sort -u)
    [[ $(typed 'mcax --mca btl_smcuda_use_cm\tf\tinf\t') == "mcax|--mca|btl_smcuda_use_cma|false|info" ]]
    [[ $(offered 'mcax --mca btl_ucx_rma ' | xargs) == "auto messages native" ]]
    [[ $(typed 'mcax bench --mca btl ^tcp,sm\t') == *"|btl|^tcp,smcuda" ]]
    [[ $(typed 'mcax serve --mca secret_file some\\ fi\t') == *"|some file" ]]
    [[ $(typed 'mcax serve --mca verbose s\t') == *"|verbose|s" ]]
}

@test "bash completes the cases, groups and kinds of memory of verify" {
    diff <(offered 'mcax verify --gpu ') <(mcax verify --list | sort -u)
    [[ $(typed 'mcax verify --group revoc\t--memory=mc\t') == "mcax|verify|--group|revocation|--memory=mcax_alloc" ]]
    [[ $(typed 'mcax verify --timeout statuses_h\t') == *"|statuses_h" ]]
    for kind in $(offered 'mcax verify --memory '); do
        mcax verify --list --gpu --memory "$kind" >/dev/null
    done
}

@test "bash completes files and folders, and runs nothing that a name holds" {
    # shellcheck disable=SC2016 # it must stay text
    touch 'odd$(touch ran)'
    [[ $(typed 'mcax serve --keep some\\ fi\t') == "mcax|serve|--keep|some file" ]]
    [[ $(typed 'mcax fetch node:7000/name some\\ fo\t') == *"|node:7000/name|some folder/" ]]
    [[ $(typed 'mcax serve --name some\\ fi\t') == *"|some fi" ]]
    # shellcheck disable=SC2016
    [[ $(typed 'mcax serve od\t') == *'|odd$(touch ran)' && ! -e ran ]]
}

# Prints the pid of a new server, and then two completed lines.
complete_beside_a_server() {
    ip link set lo up
    coproc { exec mcax serve --keep "some file"; }
    read -r -t 60 _ <&"${COPROC[0]}"
    echo "$COPROC_PID"
    typed 'mcax status --wa\t\t--prom\t'
    typed 'mcax status 1 \t'
    kill "$COPROC_PID"
}

@test "bash completes the process for status, in a network namespace that has only one" {
    export -f typed complete_beside_a_server
    run -0 --separate-stderr unshare --net --map-root-user bash -c complete_beside_a_server
    [[ ${lines[1]} == "mcax|status|--watch|${lines[0]}|--prometheus" && ${lines[2]} == "mcax|status|1" ]]
}

@test "zsh completes from the same source" {
    # shellcheck disable=SC2016 # zsh expands it
    run -0 timeout 60 zsh -f -c 'zmodload zsh/zpty && zpty shell zsh -f -i
        zpty -w shell "fpath+=($MCAX_TEST_PREFIX/share/zsh/site-functions); autoload compinit; compinit -u -D; bindkey -e"
        zpty -w shell "show() { print -r -- \${(j:|:)@} >line; echo fin\"\"ished; }; echo rea\"\"dy"
        zpty -r shell output "*ready*"
        zpty -w shell $1
        zpty -r shell output "*finished*"' - $'mcax ser\t--ke\t--mca btl_smcuda_use_cm\tf\tsome\\ fi\t\001show '
    [[ $(<line) == "mcax|serve|--keep|--mca|btl_smcuda_use_cma|false|some file" ]]
}
