# Takes a baseline and a new description, both from abidw. Prints the new one without the members that follow the
# baseline's last in a struct that may grow: one that begins with its size, or that the core owns.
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
