{{/* One part of `monitoring`, which values kept from an older release lack. Takes (list $ part). */}}
{{- define "roundhouse.monitoring" -}}
{{ get ((first .).Values.monitoring | default dict) (last .) | default dict | toYaml }}
{{- end }}

{{/* Takes (list $ name part), where part holds the user's labels and annotations. */}}
{{- define "roundhouse.monitoringMetadata" -}}
{{- $metadata := include "roundhouse.metadata" (list (first .) "monitoring" (index . 1)) | fromYaml -}}
{{- range $field, $value := pick (last .) "labels" "annotations" -}}
{{- if $value }}{{ $_ := mergeOverwrite $metadata (dict $field $value) }}{{ end -}}
{{- end -}}
{{ toYaml $metadata }}
{{- end }}

{{/* The text of a file in files/monitoring, with the engines' placeholders filled in. Takes (list $ "name"). */}}
{{- define "roundhouse.monitoringFile" -}}
{{- $files := (first .).Files -}}
{{- $text := $files.Get (print "files/monitoring/" (last .)) -}}
{{- range $name, $value := ($files.Get "files/monitoring/engines.yaml" | fromYaml).placeholders -}}
{{- $text = replace (printf "${%s}" $name) $value $text -}}
{{- end -}}
{{- $text -}}
{{- end -}}
