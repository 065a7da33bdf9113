# Returns once the head has let go of this worker, or after LIMIT seconds. Comments stay out of the pod.
#
#   bash hold.sh PORT LIMIT
printf -v port %04X "$1"
limit=$2

# With hostNetwork, /proc/net lists the whole node's connections.
ours=$(ls -l /proc/[0-9]*/fd 2>/dev/null)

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
