{{- /* Reads base/ and the components that the values turn on, applies the values, and prints the objects. */}}
{{- $objects := dict }}
{{- $context := dict "Values" .Values "Release" .Release "objects" $objects }}
{{- $security := .Values.security }}
{{- $monitoring := .Values.monitoring }}

{{- $dirs := list "base" }}
{{- range list
  (list "security" $security.enabled)
  (list "http-tls" $security.httpTls.enabled)
  (list "console-sso" (and $security.oidc.consoleClientId $security.oidc.consoleSecret))
  (list "external" .Values.external.enabled)
  (list "bucket" .Values.bucket.credentialsSecret)
  (list "monitoring" $monitoring.podMonitor)
  (list "monitoring-login" (and $monitoring.podMonitor $security.enabled))
  (list "monitoring-tls" (and $monitoring.podMonitor $security.httpTls.enabled)) }}
  {{- if last . }}{{ $dirs = append $dirs (print "components/" (first .)) }}{{ end }}
{{- end }}
{{- range $dirs }}
  {{- include "anabranch.kustomize" (dict "files" $.Files "dir" . "objects" $objects) }}
{{- end }}
{{- include "anabranch.secrets" $context }}

{{- include "anabranch.patch" (dict "objects" $objects "text" (include "anabranch.settings" $context)) }}
{{- range $name, $kind := dict "metadata" "StatefulSet" "broker" "StatefulSet" "coordinator" "Deployment"
  "console" "Deployment" "registry" "Deployment" "rollout" "Deployment" }}
  {{- $service := dict "Values" $.Values "objects" $objects "name" $name "kind" $kind }}
  {{- include "anabranch.patch" (dict "objects" $objects "text" (include "anabranch.workload" $service)) }}
  {{- if eq $kind "StatefulSet" }}{{ include "anabranch.storage" $service }}{{ end }}
{{- end }}
{{- if .Values.external.enabled }}{{ include "anabranch.external" $context }}{{ end }}

{{- if not .Values.broker.rackFromZone }}
  {{- range list "ClusterRole" "ClusterRoleBinding" }}{{ $_ := unset $objects (print . "/anabranch-zones") }}{{ end }}
  {{- $pod := (get $objects "StatefulSet/anabranch-broker").spec.template.spec }}
  {{- $_ := set $pod "automountServiceAccountToken" false }}
  {{- $env := list }}
  {{- range (first $pod.containers).env }}
    {{- if ne .name "ANABRANCH_RACK_FROM_NODE" }}{{ $env = append $env . }}{{ end }}
  {{- end }}
  {{- $_ := set (first $pod.containers) "env" $env }}
{{- end }}
{{- range $name := list "console" "registry" }}
  {{- if not (get $.Values $name).enabled }}
    {{- range keys $objects }}{{ if hasSuffix (print "/anabranch-" $name) . }}{{ $_ := unset $objects . }}{{ end }}{{ end }}
  {{- end }}
{{- end }}

{{- if $monitoring.alerts }}
  {{- $_ := set $objects "PrometheusRule/anabranch" (dict "apiVersion" "monitoring.coreos.com/v1" "kind" "PrometheusRule"
    "metadata" (dict "name" "anabranch") "spec" (.Files.Get "alerts.yml" | fromYaml)) }}
{{- end }}
{{- range pick $objects "PodMonitor/anabranch" "PrometheusRule/anabranch" }}
  {{- if $monitoring.labels }}{{ $_ := set .metadata "labels" $monitoring.labels }}{{ end }}
  {{- range .spec.podMetricsEndpoints }}
    {{- with .tlsConfig }}{{ $_ := set . "serverName" $security.httpTls.serverName }}{{ end }}
  {{- end }}
{{- end }}

{{- range .Values.patches }}{{ include "anabranch.patch" (dict "objects" $objects "text" (toYaml .)) }}{{ end }}
{{- include "anabranch.namespace" $context }}
{{- range $objects }}
---
{{ toYaml . }}
{{- end }}
{{- if .Values.bucket.url }}
---
{{- include "anabranch.bucket" (dict "Values" .Values "Release" .Release "broker" (get $objects "StatefulSet/anabranch-broker")) }}
{{- end }}
