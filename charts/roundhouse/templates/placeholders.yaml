{{- /* The operator creates the placeholder pods and check pods themselves, for pools with sharing. */ -}}
{{- if include "roundhouse.hasPools" . }}
{{- $name := "roundhouse-placeholder" }}
{{- if eq (dig "priorityClassName" $name (.Values.placeholders | default dict)) $name }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "roundhouse.labels" (list . "placeholder") | nindent 4 }}
description: Keeps other pods from preempting a placeholder, which would stop every model on its device.
value: 1000000
# A pool takes only devices that are free.
preemptionPolicy: Never
{{- end }}
{{- if dig "enabled" true (.Values.networkPolicy | default dict) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "roundhouse.metadata" (list . "placeholder" $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: accelerator-pool
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "roundhouse.selector" "operator" | nindent 14 }}
{{- end }}
{{- end }}
