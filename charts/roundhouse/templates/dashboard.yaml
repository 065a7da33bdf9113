{{- $dashboard := include "roundhouse.monitoring" (list . "dashboard") | fromYaml }}
{{- if $dashboard.enabled }}
{{- $file := include "roundhouse.monitoringFile" (list . "dashboard.yaml") | fromYaml }}
{{- $engines := .Files.Get "files/monitoring/engines.yaml" | fromYaml }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- $y := 0 }}
{{- range $row := $file.rows }}
{{- $place := dict "x" 0 "y" $y "w" 24 "h" 1 }}
{{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "row" "title" $row.title "gridPos" $place) }}
{{- $rowPanels := concat $row.panels (empty $row.withEnginePanels | ternary list $engines.panels) }}
{{- $width := div 24 (len $rowPanels) }}
{{- range $column, $panel := $rowPanels }}
{{- $isTable := eq ($panel.type | default "") "table" }}
{{- $targets := list }}
{{- range $index, $query := $panel.queries }}
{{- $target := dict "refId" (printf "%c" (add 65 $index)) "expr" $query.expr "legendFormat" ($query.legend | default "") }}
{{- $targets = append $targets (merge $target (ternary (dict "instant" true "format" "table") dict $isTable)) }}
{{- end }}
{{- $place := dict "x" (mul $column $width) "y" (add1 $y) "w" $width "h" 8 }}
{{- $look := dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0) "overrides" list }}
{{- $made := dict "id" (add1 (len $panels)) "type" "timeseries" "gridPos" $place "datasource" $source "targets" $targets "fieldConfig" $look }}
{{- $panels = append $panels (merge (omit $panel "queries" "unit") $made) }}
{{- end }}
{{- $y = add $y 9 }}
{{- end }}
{{- $_ := set $dashboard "labels" (mergeOverwrite (dict "grafana_dashboard" "1") ($dashboard.labels | default dict)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "roundhouse.monitoringMetadata" (list . "roundhouse-dashboard" $dashboard) | nindent 2 }}
data:
  roundhouse.json: |
    {{- set (omit $file "rows") "panels" $panels | toPrettyJson | nindent 4 }}
{{- end }}
