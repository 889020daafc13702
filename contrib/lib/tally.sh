# shellcheck shell=bash
# Counts tests for contrib/check. Each function prints "PASSED FAILED SKIPPED".

# tally_program NAME: counts a test program that Automake ran, from NAME.log and NAME.trs. Each case of a Check program
# counts as a test, and any other program as one test. A program that crashed or never ran has at least one failure,
# whatever it printed.
tally_program() {
    local result
    result=$(sed -n 's/^:global-test-result: *//p' "$1.trs" 2>/dev/null) || result=
    { cat "$1.log" 2>/dev/null || true; } | awk -v result="$result" -F '[ ,]+' '
        /^[0-9]+%: Checks: [0-9]+, Failures: [0-9]+, Errors: [0-9]+$/ {
            is_check = 1
            passed += $3 - $5 - $7
            failed += $5 + $7
        }
        /^--- .* is skipped$/ { skipped++; passed-- }
        END {
            if (result == "SKIP")
                skipped = 1
            else if (result != "PASS" && !failed)
                failed = 1
            else if (!is_check)
                passed = 1
            print passed + 0, failed + 0, skipped + 0
        }'
}

# tally_tap: counts the TAP report on standard input. Tests that were planned but never reported count as failed.
tally_tap() {
    awk '
        /^1\.\.[0-9]+$/      { planned = substr($0, 4) }
        /^ok .* # skip/      { skipped++; next }
        /^ok /               { passed++ }
        END                  { print passed + 0, planned ? planned - passed - skipped : 1, skipped + 0 }'
}

# tally_junit: counts pytest's JUnit XML report on standard input.
tally_junit() {
    sed -nE 's/.*<testsuite .*errors="([0-9]+)" failures="([0-9]+)" skipped="([0-9]+)" tests="([0-9]+)".*/\1 \2 \3 \4/p' |
        awk '{ print $4 - $1 - $2 - $3, $1 + $2, $3 } END { if (!NR) print 0, 1, 0 }'
}

# tally_guest: counts the output of tests/rdma/parts on standard input. Nothing may skip there, so a skip is a failure.
tally_guest() {
    awk -F '[ ,]+' '
        /^[0-9]+%: Checks: [0-9]+, Failures: [0-9]+, Errors: [0-9]+$/ { passed += $3 - $5 - $7; failed += $5 + $7 }
        /^--- .* is skipped$/                          { passed--; failed++ }
        /^[0-9]+ kept, [0-9]+ broken, [0-9]+ skipped$/ { passed += $1; failed += $3 + $5 }
        /^ok +[a-z_]+\.sh$/                            { passed++ }
        /^BROKEN +[a-z_]+\.sh$/                        { failed++ }
        END                                            { print passed + 0, failed + !(passed + failed), 0 }'
}

# tally_sum: adds up the "PASSED FAILED SKIPPED" lines on standard input.
tally_sum() {
    awk '{ passed += $1; failed += $2; skipped += $3 } END { print passed + 0, failed + 0, skipped + 0 }'
}
