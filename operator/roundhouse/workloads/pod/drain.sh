# Returns once no gateway needs this pod, or after LIMIT seconds. Comments stay out of the pod.
#
#   bash drain.sh SERVICE SERVICE_PORT PATH ENGINE_PORT LIMIT
service=$1 ops=$2 path=$3/$ROUNDHOUSE_POD_UID limit=$5
printf -v port %04X "$4"

# Whether the engine has a connection from an address that ends in $1, as /proc spells it.
# After 8 retransmissions, which take about a minute, the peer counts as gone.
connected() {
    grep -qsE ":$port [0-9A-F]*$1:.{4} 01 .{29} 0+[0-7] " /proc/net/tcp{,6}
}

# For those that cannot be asked. The first seconds let them notice that the pod is stopping.
unused() {
    ((SECONDS > 3)) && ! connected "$1"
}

# An address's last four bytes, backwards.
spelled() {
    local rest=${1%:*} bytes
    if [[ $1 == *:* ]]; then
        printf -v bytes %04X%04X "0x0${rest##*:}" "0x0${1##*:}"
    else
        printf -v bytes %02X ${1//./ }
    fi
    echo "${bytes:6}${bytes:4:2}${bytes:2:2}${bytes::2}"
}

ask() {
    timeout 3 bash -pc 'exec <>"/dev/tcp/$0/$1" && printf "GET %s HTTP/1.0\r\n\r\n" "$2" >&0 && read -r _ code _ && echo "$code"' "$1" "$ops" "$path"
}

# A pod that the kubelet stops by itself is not marked as deleted, and a gateway would return to it.
remind() {
    while sleep 10 && ((SECONDS <= limit)); do ask "$1"; done
}

await() {
    while ((SECONDS <= limit)); do
        case $(ask "$1") in
        200) remind "$1" &>/dev/null & return ;;
        409) sleep .05 ;;
        *) unused "$(spelled "$1")" && return; sleep .2 ;;
        esac
    done
}

# Prints nothing if there are none, and fails if DNS does. getent has one status for both, so a name that
# always exists tells them apart. It also gives the cluster's domain, which keeps the query in the cluster.
gateways() {
    for _ in 1 2; do
        read -r _ _ api < <(timeout 2 getent ahosts kubernetes.default.svc)
        [[ $api == *.svc.?* ]] || return
        timeout 2 getent ahosts "$service${api#*.svc}." && return
        (($? == 2)) || return
    done
}

# Looks again after each round, since DNS may have been late with a new gateway.
asked=
while ((SECONDS <= limit)); do
    if found=$(gateways); then
        before=$asked
        while read -r address _; do
            [[ ! $address || $asked == *" $address "* ]] && continue
            asked+=" $address "
            await "$address" &
        done <<<"$found"
        wait
        [[ $asked == "$before" ]] && break
    else
        [[ $asked ]] || unused '' && break
        sleep .2
    fi
done
exit 0
