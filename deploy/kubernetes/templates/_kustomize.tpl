{{/*
As much of Kustomize as the files in base/ and components/ use, so that both tools have one source.
Each template changes `objects` in place: a dict whose keys are KIND/NAME.
*/}}

{{/* Adds the resources, variables and patches of the kustomization in .dir. */}}
{{- define "anabranch.kustomize" }}
  {{- $kustomization := .files.Get (print .dir "/kustomization.yaml") | fromYaml }}
  {{- range $kustomization.resources }}
    {{- range $.files.Get (print $.dir "/" .) | splitList "\n---" }}
      {{- $object := fromYaml . }}
      {{- $_ := set $.objects (print $object.kind "/" $object.metadata.name) $object }}
    {{- end }}
  {{- end }}
  {{- range $kustomization.configMapGenerator }}
    {{- $key := print "ConfigMap/" .name }}
    {{- $empty := dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" (dict "name" .name) "data" dict }}
    {{- $map := get $.objects $key | default $empty }}
    {{- range .literals }}
      {{- $parts := splitn "=" 2 . }}
      {{- $_ := set $map.data $parts._0 $parts._1 }}
    {{- end }}
    {{- $_ := set $.objects $key $map }}
  {{- end }}
  {{- range $kustomization.patches }}
    {{- if .path }}
      {{- include "anabranch.patch" (dict "objects" $.objects "text" ($.files.Get (print $.dir "/" .path))) }}
    {{- else }}
      {{- $object := get $.objects (print .target.kind "/" .target.name) }}
      {{- range fromYamlArray .patch }}
        {{- include "anabranch.add" (dict "object" $object "operation" .) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Merges each YAML document of .text into the object that it names. */}}
{{- define "anabranch.patch" }}
  {{- range splitList "\n---" .text }}
    {{- with fromYaml . }}
      {{- if .Error }}{{ fail .Error }}{{ end }}
      {{- $key := print .kind "/" .metadata.name }}
      {{- $object := get $.objects $key | required (print "there is no " $key " to patch") }}
      {{- include "anabranch.merge" (dict "into" $object "from" .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* A strategic merge: maps by key, lists of named items by name, and all else is replaced. */}}
{{- define "anabranch.merge" }}
  {{- range $key, $new := .from }}
    {{- $old := get $.into $key }}
    {{- if and (kindIs "map" $old) (kindIs "map" $new) }}
      {{- include "anabranch.merge" (dict "into" $old "from" $new) }}
    {{- else if and (kindIs "slice" $old) (has $key (list "containers" "env" "volumes" "volumeMounts")) }}
      {{- range $item := $new }}
        {{- $namesake := dict }}
        {{- range $old }}{{ if eq .name $item.name }}{{ $namesake = . }}{{ end }}{{ end }}
        {{- if $namesake }}
          {{- include "anabranch.merge" (dict "into" $namesake "from" $item) }}
        {{- else }}
          {{- $_ := set $.into $key (append (get $.into $key) $item) }}
        {{- end }}
      {{- end }}
    {{- else }}
      {{- $_ := set $.into $key $new }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* JSON Patch's `add`, to a map or to the end of a list. */}}
{{- define "anabranch.add" }}
  {{- if ne .operation.op "add" }}{{ fail (print "the chart cannot apply the operation " .operation.op) }}{{ end }}
  {{- $steps := .operation.path | trimSuffix "/-" | splitList "/" | rest }}
  {{- $parent := .object }}
  {{- range initial $steps }}
    {{- if kindIs "slice" $parent }}{{ $parent = index $parent (atoi .) }}{{ else }}{{ $parent = get $parent . }}{{ end }}
  {{- end }}
  {{- $value := .operation.value }}
  {{- if hasSuffix "/-" .operation.path }}{{ $value = append (get $parent (last $steps)) $value }}{{ end }}
  {{- $_ := set $parent (last $steps) $value }}
{{- end }}
