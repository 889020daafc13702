# Usage: awk -f without-growth.awk BASELINE NEW, where both files are XML from abidw.
#
# Some structs may gain members at their end without breaking the ABI: those that begin with their own size, and those
# that the core allocates. This prints NEW with such members removed and the struct's old size restored, so that abidiff
# reports only the other changes.
BEGIN { FS = "'" }
/<class-decl / { name = $2 ~ /^mcax_(component|.*_ops|.*_info|btl_(connection|attachment|memory)|transfer)_t$/ ? $2 : "" }
NR == FNR {
    if (name != "" && /<class-decl /) size[name] = $4
    if (name != "" && /<data-member /) last[name] = $4
    next
}
name in size && /<class-decl / { sub(/size-in-bits='[0-9]+'/, "size-in-bits='" size[name] "'") }
name in size && /<data-member / { is_new = $4 + 0 > last[name] + 0 }
!is_new { print }
/<\/data-member>/ { is_new = 0 }
/<\/class-decl>/ { name = "" }
