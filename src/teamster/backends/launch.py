"""Starting a command once on each node, with launchers that neither carry the environment nor end copies together."""

import shlex

from teamster.backends import script as shell
from teamster.backends.base import JobRequest, fill_in

NODE_VARIABLE = "TEAMSTER_NODE"
DEAD_NODES_VARIABLE = "TEAMSTER_DEAD_HOSTS"

# These join their arguments and hand them to a shell on the other node.
_THROUGH_A_SHELL = {"blaunch", "qrsh", "rsh", "ssh"}

# The copy's script exports the environment as `setup` left it, except for the variables that each node sets itself.
_WRITE_COPY = r"""
copy=$1; shift
set -o pipefail
trap 'rm -f "$copy"' EXIT
(umask 077; {
    for name in $(compgen -e); do case $name in
        *_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | HOSTNAME | TMP | TMPDIR | NCPUS | PBS_NODENUM | PBS_TASKNUM) ;;
        ZE_AFFINITY_MASK | PBS_VNODENUM | SGE_HGR_* | SGE_JOB_SPOOL_DIR | SHELLOPTS | BASHOPTS | PWD | _) ;;
        *) printf 'export %s=%q\n' "$name" "${!name}" ;;
    esac; done
    echo 'export TEAMSTER_NODE=${1:-$(hostname)}'
    printf 'cd %q && exec' "$PWD"; printf ' %q' "$@"
} >"$copy") || exit
"""

# The slots come as lines of a host and a count. A host that has the slots of several nodes gets as many copies.
# When one fails the script ends, and with it the job.
_ON_EACH_HOST = r"""
places=$(SLOTS | awk -v share=SHARE '{ for (i = 0; i < $2; i++) {
    if (++slots[$1] % share == 0) print $1, line + 0, $1 (slots[$1] > share ? "-" slots[$1] / share : ""); line++ } }' |
    awk -v dead=" $TEAMSTER_DEAD_HOSTS " '!index(dead, " " $3 " ")')
if [ "$(echo "$places" | grep -c .)" -lt NODES ]; then
    echo "teamster: the job needs NODES nodes with SHARE slots each, and was given:" $(SLOTS) >&2; exit 1
fi
first=
leave() { trap '' TERM INT USR2; kill "$first" 2>/dev/null; wait "$first"; sleep 2; exit "$1"; }
trap 'leave 143' TERM INT USR2
while read -r host node name; do
    if [ -z "$first" ]; then /bin/bash "$copy" "$name" & first=$!
    else (trap '' USR2; LAUNCHER /bin/bash COPY "$name" </dev/null FILTER || kill $$) & fi
done < <(echo "$places" | head -n NODES)
wait "$first" || leave $?
wait
"""

# pbsdsh succeeds whatever became of its task, and only says so.
_PBSDSH_FILTER = "2>&1 | awk '{ print } /pbsdsh.*exit status [1-9]/ { failed = 1 } END { exit failed }'"


def spread(request: JobRequest, launcher: str, slots: str, share: int) -> tuple[str, str]:
    """What `BatchBackend.launch` returns.

    A `launcher` with `{host}` or `{node}` is run for each node but the first, any other once for them all. `slots` is
    a shell command that lists the job's hosts, each with a number of slots, of which `share` make one node.
    """
    program = shlex.split(launcher)[0].rpartition("/")[2]
    copy = '"$(printf %q "$copy")"' if program in _THROUGH_A_SHELL else '"$copy"'
    sizes = {"nodes": request.nodes, "cores": request.cores, "gpus": request.gpus.number}
    line = fill_in(launcher, sizes | {"host": '"$host"', "node": '"$node"'})
    if "{host}" in launcher or "{node}" in launcher:
        text = _ON_EACH_HOST
        placeholders = {
            "SHARE": share,
            "NODES": request.nodes,
            "COPY": copy,
            "SLOTS": slots,
            "FILTER": _PBSDSH_FILTER if program == "pbsdsh" else "",
            "LAUNCHER": line,  # last, since the user's text may hold any of the other names
        }
        for placeholder, value in placeholders.items():
            text = text.replace(placeholder, str(value))
    else:
        text = f"\n{line} /bin/bash {copy}\n"
    preparation = f"tm_launch=$(cat <<'END_OF_LAUNCH'{_WRITE_COPY.rstrip()}{text}END_OF_LAUNCH\n)"
    file = f'{shell.quote(request.log_folder / request.tag)}."$TEAMSTER_INDEX".sh'
    return preparation, f'/bin/bash -c "$tm_launch" teamster {file} {shell.join(request.command)}'
