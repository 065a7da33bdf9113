# shellcheck shell=bash
# A worker's preStop hook. Returns once the head has disconnected from this worker, or after LIMIT seconds.
#
#   bash hold.sh PORT LIMIT
#
#   PORT   the port at either end of the connection between head and worker
#   LIMIT  the longest wait, in seconds
#
# In the pod, the text of ../pod/kill.sh follows it. Comments and indentation are left out.
printf -v port %04X "$1"
limit=$2

# With hostNetwork, /proc/net lists the whole node's connections, so note which sockets are this pod's.
ours=$(ls -l /proc/[0-9]*/fd 2>/dev/null)

# Succeeds while one of this pod's sockets has an established connection on the port.
# After 8 retransmissions, which take about a minute, the peer counts as gone.
held() {
    while read -r _ _ _ state _ _ retries _ _ inode _; do
        [[ $state == 01 && $retries == 0000000[0-7] && $ours == *"socket:[$inode]"* ]] && return
    done < <(grep -hs ":$port " /proc/net/tcp{,6})
    false
}

while ((SECONDS <= limit)) && held; do
    sleep .2
done
