# ControllerRevisions exactly as an earlier release stored them. Users' clusters hold such objects, so never
# edit or regenerate this file.
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: single-312b3a46ef
  namespace: default
  labels: {roundhouse.dev/endpoint: single, app.kubernetes.io/name: inference-endpoint, app.kubernetes.io/instance: single, app.kubernetes.io/part-of: roundhouse, app.kubernetes.io/managed-by: roundhouse,
    roundhouse.dev/revision: 312b3a46ef}
  ownerReferences:
  - {apiVersion: roundhouse.dev/v1alpha1, kind: InferenceEndpoint, name: single, uid: the-uid, controller: true, blockOwnerDeletion: true}
revision: 1
data:
  format: 1
  id: 312b3a46ef
  model: org/repo
  accelerator: cpu
  devices: 0
  pod:
    metadata:
      labels: {roundhouse.dev/endpoint: single, app.kubernetes.io/name: inference-endpoint, app.kubernetes.io/instance: single, app.kubernetes.io/part-of: roundhouse, app.kubernetes.io/managed-by: roundhouse,
        roundhouse.dev/role: head, roundhouse.dev/engine: vllm, roundhouse.dev/revision: 312b3a46ef}
      annotations: {roundhouse.dev/served-model: single, roundhouse.dev/adapters: '{"sql":{"model":"sql"}}', roundhouse.dev/limits: '{"modelId":"org/repo"}', kubectl.kubernetes.io/default-container: engine}
    spec:
      initContainers:
      - name: fetch
        image: roundhouse:0.1.0
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        args: [fetch, --cache, /mnt/cache]
        env:
        - {name: HOME, value: /home/engine}
        - {name: USER, value: engine}
        - {name: HF_HOME, value: /mnt/cache/huggingface}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        - {name: ROUNDHOUSE_DOWNLOADS, value: '[{"source":"org/repo","want":"weights","folder":"/mnt/fetched/model"},{"source":"org/sql","want":"weights","folder":"/mnt/fetched/adapters"}]'}
        volumeMounts:
        - {name: home, mountPath: /home/engine}
        - {name: tmp, mountPath: /tmp}
        - {name: fetched, mountPath: /mnt/fetched}
        - {name: cache, mountPath: /mnt/cache}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
      containers:
      - name: engine
        image: docker.io/vllm/vllm-openai-cpu:v0.35.0
        args: [org/repo, --served-model-name, single, --host, 0.0.0.0, --port, '8000', --lora-modules, sql=/mnt/fetched/adapters, --enable-lora, --max-loras, '1', --max-lora-rank, '64']
        env:
        - {name: HOME, value: /home/engine}
        - {name: USER, value: engine}
        - {name: HF_HOME, value: /mnt/cache/huggingface}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        - {name: HF_HUB_OFFLINE, value: '1'}
        - name: ROUNDHOUSE_POD_UID
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: metadata.uid}
        ports:
        - {name: http, containerPort: 8000, protocol: TCP}
        volumeMounts:
        - {name: home, mountPath: /home/engine}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: fetched, mountPath: /mnt/fetched}
        - {name: cache, mountPath: /mnt/cache}
        startupProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 21600
          terminationGracePeriodSeconds: 10
        readinessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 3
        livenessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 20
          timeoutSeconds: 15
          failureThreshold: 9
          terminationGracePeriodSeconds: 10
        lifecycle:
          preStop:
            exec:
              command: [/bin/sh, -c, 'bash -pc "$0" drain "$@"

                  status=$?

                  {

                  sleep 1.5

                  while [ "$6" ] && grep -qsE "$(printf '':%04X [^ ]+ 01 '' "$4")" /proc/net/tcp /proc/net/tcp6; do sleep .2; done

                  cd /proc && for pid in [0-9]*; do

                  [ ! "$pid" -ef self ] && [ "$pid/ns/mnt" -ef self/ns/mnt ] && kill -9 "$pid"

                  done

                  } >/dev/null 2>&1 &

                  exit $status', 'service=$1 ops=$2 path=$3/$ROUNDHOUSE_POD_UID limit=$5

                  printf -v port %04X "$4"

                  connected() {

                  grep -qsE ":$port [0-9A-F]*$1:.{4} 01 .{29} 0+[0-7] " /proc/net/tcp{,6}

                  }

                  unused() {

                  ((SECONDS > 3)) && ! connected "$1"

                  }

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

                  timeout 3 bash -pc ''exec <>"/dev/tcp/$0/$1" && printf "GET %s HTTP/1.0\r\n\r\n" "$2" >&0 && read -r _ code _ && echo "$code"'' "$1" "$ops" "$path"

                  }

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

                  gateways() {

                  for _ in 1 2; do

                  read -r _ _ api < <(timeout 2 getent ahosts kubernetes.default.svc)

                  [[ $api == *.svc.?* ]] || return

                  timeout 2 getent ahosts "$service${api#*.svc}." && return

                  (($? == 2)) || return

                  done

                  }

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

                  [[ $asked ]] || unused '''' && break

                  sleep .2

                  fi

                  done

                  exit 0', roundhouse-gateway-ops.roundhouse-system.svc, '9090', /drained, '8000', '600']
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
      volumes:
      - name: home
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir: {medium: Memory}
      - name: fetched
        emptyDir: {}
      - name: cache
        persistentVolumeClaim: {claimName: single-cache}
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
      terminationGracePeriodSeconds: 610
      shareProcessNamespace: true
  parts:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: single-cache}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 1Gi}
  adapters: [sql]
  settings:
  - {name: model, value: org/repo, outcome: translated, result: org/repo}
  - {name: adapters, value: sql, outcome: translated, result: --lora-modules sql=/mnt/fetched/adapters}
  - {name: ROPE_FACTOR, value: '2', outcome: unsupported, note: 'override rope_parameters through hf-overrides, with the model''s own rope_theta, or vLLM will refuse a context above the model''s own'}
  warnings: ['ROPE_FACTOR: override rope_parameters through hf-overrides, with the model''s own rope_theta, or vLLM will refuse a context above the model''s own']
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: group-9836deda99
  namespace: default
  labels: {roundhouse.dev/endpoint: group, app.kubernetes.io/name: inference-endpoint, app.kubernetes.io/instance: group, app.kubernetes.io/part-of: roundhouse, app.kubernetes.io/managed-by: roundhouse,
    roundhouse.dev/revision: 9836deda99}
  ownerReferences:
  - {apiVersion: roundhouse.dev/v1alpha1, kind: InferenceEndpoint, name: group, uid: the-uid, controller: true, blockOwnerDeletion: true}
revision: 1
data:
  format: 1
  id: 9836deda99
  model: pvc://models/a
  accelerator: nvidia
  devices: 1
  pod:
    metadata:
      labels: {roundhouse.dev/endpoint: group, app.kubernetes.io/name: inference-endpoint, app.kubernetes.io/instance: group, app.kubernetes.io/part-of: roundhouse, app.kubernetes.io/managed-by: roundhouse,
        roundhouse.dev/role: head, roundhouse.dev/engine: vllm, roundhouse.dev/revision: 9836deda99}
      annotations: {roundhouse.dev/served-model: group, roundhouse.dev/limits: '{"modelId":"pvc://models/a"}', kubectl.kubernetes.io/default-container: engine}
    spec:
      containers:
      - name: engine
        image: docker.io/vllm/vllm-openai:v0.35.0
        args: [/mnt/model/a, --tensor-parallel-size, '1', --pipeline-parallel-size, '2', --served-model-name, group, --host, 0.0.0.0, --port, '8000', --nnodes, '2', --node-rank, '0', --master-addr, group-g$(ROUNDHOUSE_GROUP).group-workers.default.svc,
          --master-port, '29501']
        env:
        - name: ROUNDHOUSE_GROUP
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: 'metadata.labels[''roundhouse.dev/group'']'}
        - name: ROUNDHOUSE_POD_NAME
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: metadata.name}
        - name: ROUNDHOUSE_POD_IP
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: status.podIP}
        - {name: HOME, value: /home/engine}
        - {name: USER, value: engine}
        - {name: HF_HOME, value: /home/engine/.cache/huggingface}
        - {name: VLLM_HOST_IP, value: $(ROUNDHOUSE_POD_IP)}
        - name: ROUNDHOUSE_POD_UID
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: metadata.uid}
        ports:
        - {name: http, containerPort: 8000, protocol: TCP}
        resources:
          limits: {nvidia.com/gpu: '1'}
        volumeMounts:
        - {name: home, mountPath: /home/engine}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: model, mountPath: /mnt/model, readOnly: true}
        startupProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 21600
          terminationGracePeriodSeconds: 10
        readinessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 3
        livenessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 20
          timeoutSeconds: 15
          failureThreshold: 9
          terminationGracePeriodSeconds: 10
        lifecycle:
          preStop:
            exec:
              command: [/bin/sh, -c, 'bash -pc "$0" drain "$@"

                  status=$?

                  {

                  sleep 1.5

                  while [ "$6" ] && grep -qsE "$(printf '':%04X [^ ]+ 01 '' "$4")" /proc/net/tcp /proc/net/tcp6; do sleep .2; done

                  cd /proc && for pid in [0-9]*; do

                  [ ! "$pid" -ef self ] && [ "$pid/ns/mnt" -ef self/ns/mnt ] && kill -9 "$pid"

                  done

                  } >/dev/null 2>&1 &

                  exit $status', 'service=$1 ops=$2 path=$3/$ROUNDHOUSE_POD_UID limit=$5

                  printf -v port %04X "$4"

                  connected() {

                  grep -qsE ":$port [0-9A-F]*$1:.{4} 01 .{29} 0+[0-7] " /proc/net/tcp{,6}

                  }

                  unused() {

                  ((SECONDS > 3)) && ! connected "$1"

                  }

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

                  timeout 3 bash -pc ''exec <>"/dev/tcp/$0/$1" && printf "GET %s HTTP/1.0\r\n\r\n" "$2" >&0 && read -r _ code _ && echo "$code"'' "$1" "$ops" "$path"

                  }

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

                  gateways() {

                  for _ in 1 2; do

                  read -r _ _ api < <(timeout 2 getent ahosts kubernetes.default.svc)

                  [[ $api == *.svc.?* ]] || return

                  timeout 2 getent ahosts "$service${api#*.svc}." && return

                  (($? == 2)) || return

                  done

                  }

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

                  [[ $asked ]] || unused '''' && break

                  sleep .2

                  fi

                  done

                  exit 0', roundhouse-gateway-ops.roundhouse-system.svc, '9090', /drained, '8000', '600']
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
      volumes:
      - name: home
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir: {medium: Memory}
      - name: model
        persistentVolumeClaim: {claimName: models, readOnly: true}
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 610
      shareProcessNamespace: true
      tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  settings:
  - {name: model, value: 'pvc://models/a', outcome: translated, result: /mnt/model/a}
  workers:
  - name: w
    pods: 1
    accelerator: nvidia
    devices: 1
    pod:
      metadata:
        labels: {roundhouse.dev/endpoint: group, app.kubernetes.io/name: inference-endpoint, app.kubernetes.io/instance: group, app.kubernetes.io/part-of: roundhouse, app.kubernetes.io/managed-by: roundhouse,
          roundhouse.dev/role: worker, roundhouse.dev/engine: vllm, roundhouse.dev/worker-set: w, roundhouse.dev/revision: 9836deda99}
        annotations: {kubectl.kubernetes.io/default-container: engine}
      spec:
        containers:
        - name: engine
          image: docker.io/vllm/vllm-openai:v0.35.0
          command: [bash, -pc, 'leader=$$ROUNDHOUSE_LEADER

              echo "Waiting for the leader at $$leader"

              port=/dev/tcp/$${leader/:/\/}

              until timeout 3 bash -pc '': <"$$0"'' "$$port" && exec 3<"$$port"; do sleep 1; done 2>/dev/null

              { read -r _ <&3; echo "The leader has ended"; kill $$$$; sleep 5; kill -9 $$$$; } &

              rank=$$((ROUNDHOUSE_FIRST_RANK + $${ROUNDHOUSE_POD_NAME##*-}))

              exec vllm serve "$$@" --node-rank "$$rank" --api-server-count 0 3<&-', worker]
          args: [/mnt/model/a, --tensor-parallel-size, '1', --pipeline-parallel-size, '2', --served-model-name, group, --host, 0.0.0.0, --port, '8000', --nnodes, '2', --master-addr, group-g$(ROUNDHOUSE_GROUP).group-workers.default.svc,
            --master-port, '29501', --headless]
          env:
          - name: ROUNDHOUSE_GROUP
            valueFrom:
              fieldRef: {apiVersion: v1, fieldPath: 'metadata.labels[''roundhouse.dev/group'']'}
          - name: ROUNDHOUSE_POD_NAME
            valueFrom:
              fieldRef: {apiVersion: v1, fieldPath: metadata.name}
          - name: ROUNDHOUSE_POD_IP
            valueFrom:
              fieldRef: {apiVersion: v1, fieldPath: status.podIP}
          - {name: HOME, value: /home/engine}
          - {name: USER, value: engine}
          - {name: HF_HOME, value: /home/engine/.cache/huggingface}
          - {name: ROUNDHOUSE_LEADER, value: 'group-g$(ROUNDHOUSE_GROUP).group-workers.default.svc:29501'}
          - {name: ROUNDHOUSE_FIRST_RANK, value: '1'}
          - {name: VLLM_HOST_IP, value: $(ROUNDHOUSE_POD_IP)}
          - name: ROUNDHOUSE_POD_UID
            valueFrom:
              fieldRef: {apiVersion: v1, fieldPath: metadata.uid}
          resources:
            limits: {nvidia.com/gpu: '1'}
          volumeMounts:
          - {name: home, mountPath: /home/engine}
          - {name: tmp, mountPath: /tmp}
          - {name: shm, mountPath: /dev/shm}
          - {name: model, mountPath: /mnt/model, readOnly: true}
          lifecycle:
            preStop:
              exec:
                command: [bash, -pc, 'printf -v port %04X "$1"

                    limit=$2

                    ours=$(ls -l /proc/[0-9]*/fd 2>/dev/null)

                    held() {

                    while read -r _ _ _ state _ _ retries _ _ inode _; do

                    [[ $state == 01 && $retries == 0000000[0-7] && $ours == *"socket:[$inode]"* ]] && return

                    done < <(grep -hs ":$port " /proc/net/tcp{,6})

                    false

                    }

                    while ((SECONDS <= limit)) && held; do

                    sleep .2

                    done

                    {

                    sleep 1.5

                    while [ "$6" ] && grep -qsE "$(printf '':%04X [^ ]+ 01 '' "$4")" /proc/net/tcp /proc/net/tcp6; do sleep .2; done

                    cd /proc && for pid in [0-9]*; do

                    [ ! "$pid" -ef self ] && [ "$pid/ns/mnt" -ef self/ns/mnt ] && kill -9 "$pid"

                    done

                    } >/dev/null 2>&1 &', hold, '29501', '600']
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
        volumes:
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
        - name: model
          persistentVolumeClaim: {claimName: models, readOnly: true}
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 2000
          runAsGroup: 0
          seccompProfile: {type: RuntimeDefault}
        terminationGracePeriodSeconds: 610
        shareProcessNamespace: true
        tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  headAdmitsWorkers: true
