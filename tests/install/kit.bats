#!/usr/bin/env bats
# What the author of a third-party btl relies on: building one against only the tree in MCAX_TEST_PREFIX, testing it
# with `mcax verify`, selecting it, and a stable ABI.

bats_require_minimum_version 1.5.0

setup_file() {
    export PATH=$MCAX_TEST_PREFIX/bin:$PATH PKG_CONFIG_PATH=$MCAX_TEST_PREFIX/lib/pkgconfig
    export MCAX_COMPONENT_PATH=$BATS_FILE_TMPDIR/btl-sockets
    cp -r "$MCAX_TEST_SRCDIR/contrib/btl-sockets" "$BATS_FILE_TMPDIR"
    make -C "$MCAX_COMPONENT_PATH" CFLAGS="-O2 -Wall -Wextra -Werror"
    # shellcheck disable=SC2046 # pkg-config prints several arguments
    cc -shared -fPIC -o "$MCAX_COMPONENT_PATH/mcax_btl_faulty.so" \
        "$MCAX_TEST_SRCDIR/tests/install/faulty.c" $(pkg-config --cflags --libs mcax)
}

setup() {
    cd "$BATS_TEST_TMPDIR" && seq 100000 >file
    set -o pipefail
}

# moves_by PATH [SERVE_BTL] [FETCH_BTL]: copies a file, with MCAX_BTL set so on each side, and checks that fetch reports
# that path.
moves_by() {
    MCAX_BTL=${2:-} mcax serve file | MCAX_BTL=${3:-} mcax fetch copy 2>stderr.txt && cmp file copy &&
        grep -F " by $1" stderr.txt
}

# verify_all [OPTION...]: runs every case. In a full run some need 9 GiB of memory, so this takes the lock with which
# tests/behaviour/runner.c keeps parallel builds from running such cases at once.
verify_all() {
    flock --close "$MCAX_TEST_SRCDIR" mcax verify "$@"
}

# verify_detects FAULT CASE [CAUSE]: that case of `mcax verify` passes on the btl of faulty.c, and fails once FAULT is
# on. No path of a source file is shown.
verify_detects() {
    mcax verify --mca btl faulty "$2"
    MCAX_TEST_FAULT=$1 run -1 mcax verify --mca btl faulty --fail-fast --timeout 2 "$2"
    [[ $output == *"BROKEN  faulty:"*"$2"*": "*".c:"*$'\ncause:  '*"${3:-}"*" 1 broken"* ]]
    [[ $output != *framework/verify* ]]
}

@test "the example is about 400 lines, and keeps every promise" {
    (($(wc -l <"$MCAX_COMPONENT_PATH/sockets.c") <= 440))
    MCAX_BTL=sockets run -0 verify_all
    [[ $output == *"ok      sockets:messages atomics_add_up: "* && ${lines[-1]} == *" kept, 0 broken, 0 skipped" ]]
}

@test "the example, which knows nothing of the guard, gets none of the descriptors 0 to 2" {
    MCAX_BTL=sockets MCAX_TEST_STDIO=closed-late run -0 mcax verify atomics_add_up
    [[ $output == *"ok      sockets:messages atomics_add_up: "* ]]
}

@test "the example carries GPU memory" {
    LD_LIBRARY_PATH=$MCAX_TEST_DRIVER MCAX_BTL=sockets run -0 mcax verify --gpu every_size_moves expected_message_of_any
    [[ $output == *"ok      sockets:staged "* ]]
}

# tests/behaviour runs every case on these paths of the same build, so only a full run repeats them all here.
@test "smcuda keeps its promises" {
    local options=(--group transfer)
    [[ ${MCAX_TEST_FULL:-} != 1 ]] || options=()
    run -0 verify_all "${options[@]}"
    [[ $output == *"ok      smcuda:c"*"ok      smcuda:mapped"* ]]
}

@test "ucx keeps its promises" {
    local options=(--group transfer)
    [[ ${MCAX_TEST_FULL:-} != 1 ]] || options=()
    run -0 verify_all --mca btl ucx "${options[@]}"
    [[ $output == *"ok      ucx:messages"* ]]
}

@test "verify detects a dropped packet" {
    verify_detects drop expected_message_of_any_size "Packets are lost"
}

@test "verify detects a corrupted packet" {
    verify_detects corrupt every_size_moves "or changed"
}

@test "verify detects reordered packets" {
    verify_detects reorder unexpected_messages_keep_order
}

@test "verify detects a lost wake-up" {
    verify_detects sleep messages_wake_sleepers "A wake-up for a packet is missing"
}

# Each of these hangs until its timeout, so they run side by side.
@test "verify names the duty that a btl neglects" {
    local fault runs=()
    MCAX_TEST_FAULT=room mcax verify --mca btl faulty --fail-fast --timeout 4 >whole 3>&- &
    runs+=($!)
    for fault in urgent mute loan; do
        MCAX_TEST_FAULT=$fault mcax verify --mca btl faulty --diagnose --timeout 4 >"$fault" 3>&- &
        runs+=($!)
    done
    for fault in "${runs[@]}"; do
        wait "$fault" && return 1
    done
    [[ $(<whole) == "BROKEN "*" basic_duties: "*"cause:  A wake-up for room is missing"*"0 kept, 1 broken"* ]]
    grep -F "cause:  A wake-up for an urgent packet is missing" urgent
    grep -F mcax_btl_connected mute
    grep -F mcax_btl_return loan
    run -0 mcax verify --mca btl faulty --diagnose
    [[ $output == "cause:  none found"* ]]
}

@test "a hang names the call that each process is in, and its cause" {
    MCAX_TEST_FAULT=mute run -1 mcax verify --mca btl faulty --timeout 1
    [[ $output == *"lead: is still in, or has just passed, mcax_connect(side->mcax, "* ]]
    [[ $output == *"cause:  The connection is never completed"* ]]
}

@test "verify detects a write after the disconnect" {
    verify_detects late revocation_covers_disconnected_holder
}

@test "verify fails where nothing connects, or no case has the name" {
    run -1 mcax verify --mca btl self
    [[ $output == "BROKEN "*"no transport reaches the peer"* ]]
    [[ $output != *cause:* ]]
    run -1 mcax verify no_such_promise
    run -2 mcax verify --timeout soon
}

@test "verify runs one group or kind of memory, leaves out what it is told to, and lists the groups" {
    run -0 mcax verify --group transfer --skip waiting_owner every_
    [[ $output == *" every_size_moves: "*" every_alignment_moves: "* && $output != *waiting_owner* ]]
    [[ $output != *every_sleeper_is_woken* ]]
    run -0 mcax verify --memory mcax_alloc every_alignment_moves
    [[ $output == "ok      smcuda:mapped "*"1 kept, 0 broken, 0 skipped" ]]
    run -2 mcax verify --group transfers
    [[ $output == *"no group 'transfers'"*" revocation "* ]]
}

@test "verify lists its cases, and suggests the nearest for a wrong name" {
    run -0 mcax verify --list every_size_m
    [[ ${lines[0]} == every_size_moves && $output != *every_alignment* ]]
    run -1 mcax verify Atomics-add-upp
    [[ $output == *"no case has 'Atomics-add-upp' in its name"*"the nearest "*" atomics_add_up"* ]]
    run -0 mcax verify --list evry_alignment atomics_add_up
    [[ $output == *"'evry_alignment'"*" every_alignment_moves"*$'\natomics_add_up'* ]]
    run -0 mcax verify --list --skip gigabite
    [[ $output == *"--skip leaves out nothing"*"the nearest "*gigabytes* ]]
    run -2 mcax verify --group revokation
    [[ $output == *"the nearest is revocation;"* ]]
    run -1 mcax verify --memory heap
    [[ $output == *"--memory takes malloc"* ]]
}

@test "verify works with the log on" {
    mcax verify --mca verbose 1 probe_leaves_message_queued
}

@test "a priority in a parameter file makes sockets win over smcuda" {
    moves_by smcuda
    echo 'btl_sockets_priority = 90' >sockets.conf
    MCAX_PARAM_FILES=sockets.conf moves_by sockets
}

@test "where sockets is preferred and cannot connect, smcuda takes over" {
    export MCAX_BTL_SOCKETS_PRIORITY=90 MCAX_LINK_SOCKET_DIR=$BATS_TEST_TMPDIR MCAX_BTL=sockets,smcuda
    mcax serve file | unshare --net --map-root-user sh -c 'ip link set lo up && exec mcax fetch copy' 2>stderr.txt
    cmp file copy && grep -F " by smcuda" stderr.txt
}

@test "different selections agree on a btl, or each side's reason is given" {
    moves_by sockets smcuda,sockets ^smcuda
    run ! moves_by nothing smcuda sockets
    grep -E 'smcuda, here: excluded by btl = "sockets".*sockets, there: excluded by btl = "smcuda"' stderr.txt
}

# Builds the example of release 0.1, whose name is tcp, against that release's headers, in the folder `old`.
build_old_example() {
    cp -r "$MCAX_TEST_SRCDIR/tests/abi/0.1/btl-tcp" old
    make -C old CPPFLAGS="-I$MCAX_TEST_SRCDIR/tests/abi/0.1"
}

@test "the example of 0.1 shadows the real tcp when it is on component_path" {
    build_old_example
    MCAX_COMPONENT_PATH=old run -0 mcax info --all --parsable
    [[ $output == *btl_tcp_no_delay* && $output != *btl_tcp_links* ]]
    run -0 mcax info --all --parsable
    [[ $output != *btl_tcp_no_delay* && $output == *btl_tcp_links* ]]
}

# Chance decides which side leads the wire-up, and the example behaves differently in the two roles.
@test "the example of 0.1 and the real tcp refuse each other at once, and say why" {
    build_old_example
    export MCAX_CONNECT_TIMEOUT=600s
    for folders in {old:none,none:old}{,,,,,}; do
        mkdir -p none && rm -f key && mkfifo key
        MCAX_COMPONENT_PATH=${folders%:*} mcax --mca btl tcp serve file >key 3>&- &
        server=$!
        MCAX_COMPONENT_PATH=${folders#*:} run timeout 20 mcax --mca btl tcp fetch copy <key
        kill "$server" || true
        [[ $status == 1 && $output == *"no transport reaches the peer"*component_path* ]]
    done
}

@test "a plugin that was built against the headers of 0.1 still works" {
    build_old_example
    MCAX_COMPONENT_PATH=old moves_by tcp tcp tcp
    MCAX_COMPONENT_PATH=old MCAX_BTL=tcp run -0 mcax verify ranges_ attach_later_ batch_ abort signal_ revoke_ discard_
    [[ $output == *"ok      tcp:messages     batch_moves_what_a_loop_would: "* && ${lines[-1]} == *" 0 broken, 0 skipped" ]]
}

@test "the library and the plugin interfaces match their baselines" {
    "$MCAX_TEST_SRCDIR/tests/abi/compare" "$MCAX_TEST_PREFIX"
}

# breaks_abi SED-SCRIPT WORD: after that edit to a copy of btl.h, the ABI check fails and its report contains WORD.
breaks_abi() {
    cp -r "$MCAX_TEST_PREFIX" changed
    sed -i "$1" changed/include/mcax/btl.h
    "$MCAX_TEST_SRCDIR/tests/abi/compare" changed >report 2>&1 && return 1
    grep -F "$2" report
}

@test "the ABI check rejects a new field in the middle of a table" {
    breaks_abi 's|/\* ---- Optional ---- \*/|void *intruder;|' intruder
}

@test "the ABI check rejects two operations that have changed places" {
    breaks_abi 's|(\*abandon)|(*swapped)|; s|(\*disconnect)|(*abandon)|; s|(\*swapped)|(*disconnect)|' abandon
}

@test "the ABI check rejects an operation with an extra parameter" {
    breaks_abi 's|(\*abandon)(void \*endpoint|&, int more|' abandon
}

@test "the ABI check accepts a new field at the end of a table" {
    cp -r "$MCAX_TEST_PREFIX" changed
    sed -i 's|^} mcax_btl_ops_t;|void *newcomer; &|' changed/include/mcax/btl.h
    grep -q newcomer changed/include/mcax/btl.h
    "$MCAX_TEST_SRCDIR/tests/abi/compare" changed
}
