{{/* What the values change. Each template gets the chart's context, with `objects` added. */}}

{{/* Patches for the variables, and for annotations. */}}
{{- define "anabranch.settings" }}
{{- $oidc := .Values.security.oidc }}
{{- $peers := list }}
{{- $addresses := list }}
{{- range until (int .Values.metadata.replicas) }}
  {{- $address := printf "anabranch-metadata-%d.anabranch-metadata:9100" . }}
  {{- $peers = append $peers (printf "%d=%s" . $address) }}
  {{- $addresses = append $addresses $address }}
{{- end }}
{{- $providerCa := ternary "/secrets/oidc-ca/ca.crt" "" (ne $oidc.caSecret "") }}
kind: ConfigMap
metadata: { name: anabranch }
data:
  ANABRANCH_PEERS: {{ join "," $peers | quote }}
  ANABRANCH_METADATA: {{ join "," $addresses | quote }}
  ANABRANCH_MIN_BROKERS: {{ min 3 .Values.broker.replicas | quote }}
  {{- if .Values.external.enabled }}
  EXTERNAL_DOMAIN: {{ quote .Values.external.domain }}
  {{- end }}
  {{- if $oidc.issuer }}
  ANABRANCH_OIDC_CLOCK_SKEW_SECONDS: {{ int $oidc.clockSkewSeconds | quote }}
  {{- range $flag, $value := dict "ISSUER" $oidc.issuer "AUDIENCE" $oidc.audience "JWKS_URL" $oidc.jwksUrl
    "PRINCIPAL_CLAIM" $oidc.principalClaim "GROUPS_CLAIM" $oidc.groupsClaim "CA" $providerCa }}
  {{- with $value }}
  ANABRANCH_OIDC_{{ $flag }}: {{ quote . }}
  {{- end }}
  {{- end }}
  {{- end }}
---
kind: ConfigMap
metadata: { name: anabranch }
data: {{ toJson .Values.env }}
---
kind: ConfigMap
metadata: { name: anabranch-console }
{{- $console := dict }}
{{- with .Values.console.publicUrl }}{{ $_ := set $console "ANABRANCH_PUBLIC_URL" . }}{{ end }}
{{- with $oidc.consoleClientId }}
  {{- $_ := set $console "ANABRANCH_OIDC_CLIENT_ID" . }}
  {{- $_ := set $console "ANABRANCH_OIDC_ISSUER" $oidc.issuer }}
  {{- with $providerCa }}{{ $_ := set $console "ANABRANCH_OIDC_CA" . }}{{ end }}
{{- end }}
data: {{ mergeOverwrite $console .Values.console.env | toJson }}
---
kind: ConfigMap
metadata: { name: anabranch-registry }
{{- $registry := dict }}
{{- with .Values.registry.hosts }}{{ $_ := set $registry "OTHER_HOSTS" (join "," .) }}{{ end }}
data: {{ mergeOverwrite $registry .Values.registry.env | toJson }}
{{- with .Values.bucket.serviceAccountAnnotations }}
---
kind: ServiceAccount
metadata: { name: anabranch-broker, annotations: {{ toJson . }} }
{{- end }}
{{- end }}

{{/* A patch for the StatefulSet or Deployment of the service .name. */}}
{{- define "anabranch.workload" }}
{{- $own := get .Values .name }}
kind: {{ .kind }}
metadata: { name: anabranch-{{ .name }} }
spec:
  {{- with $own.replicas }}
  replicas: {{ . }}
  {{- end }}
  template:
    metadata:
      annotations:
        {{- /* It does the job of the hash that Kustomize adds to a ConfigMap's name. */}}
        {{- $variables := get .objects (print "ConfigMap/anabranch-" .name) | default (get .objects "ConfigMap/anabranch") }}
        checksum/variables: {{ toJson $variables.data | sha256sum | quote }}
    spec:
      containers:
        - name: {{ .name }}
          image: {{ print .Values.image.repository ":" .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with $own.resources }}
          resources: {{ toJson . }}
          {{- end }}
      {{- if and .Values.security.oidc.caSecret (has .name (list "broker" "console")) }}
          volumeMounts:
            - { name: oidc-ca, mountPath: /secrets/oidc-ca, readOnly: true }
      volumes:
        - name: oidc-ca
          secret: { secretName: {{ quote .Values.security.oidc.caSecret }}, items: [{ key: ca.crt, path: ca.crt }] }
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $own.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with $own.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- if $own.onePerNode }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: anabranch, app.kubernetes.io/component: {{ .name }} }
      {{- end }}
{{- end }}

{{/* Gives the claims of the service .name their size and class. */}}
{{- define "anabranch.storage" }}
  {{- $storage := (get .Values .name).storage }}
  {{- $claim := (first (get .objects (print "StatefulSet/anabranch-" .name)).spec.volumeClaimTemplates).spec }}
  {{- $_ := set $claim.resources.requests "storage" $storage.size }}
  {{- with $storage.className }}{{ $_ := set $claim "storageClassName" . }}{{ end }}
{{- end }}

{{/* Makes a Service for each broker, after the first one in components/external. */}}
{{- define "anabranch.external" }}
  {{- $first := get .objects "Service/anabranch-broker-0" | toYaml }}
  {{- range keys .objects }}
    {{- if hasPrefix "Service/anabranch-broker-" . }}{{ $_ := unset $.objects . }}{{ end }}
  {{- end }}
  {{- range until (int .Values.broker.replicas) }}
    {{- $name := print "anabranch-broker-" . }}
    {{- $service := replace "anabranch-broker-0" $name $first | fromYaml }}
    {{- with $.Values.external.sourceRanges }}{{ $_ := set $service.spec "loadBalancerSourceRanges" . }}{{ end }}
    {{- with $.Values.external.annotations }}
      {{- $_ := set $service.metadata "annotations" (toJson . | replace "{broker}" $name | fromJson) }}
    {{- end }}
    {{- $_ := set $.objects (print "Service/" $name) $service }}
  {{- end }}
{{- end }}

{{/* Wherever an object names one of the Kustomize files' Secrets, puts the name that the values give it. */}}
{{- define "anabranch.secrets" }}
  {{- $security := .Values.security }}
  {{- $names := dict
    "anabranch-tls" $security.tlsSecret
    "anabranch-internal-tls" $security.internalTlsSecret
    "anabranch-admin" $security.adminSecret
    "anabranch-registry-tls" $security.registryTlsSecret
    "anabranch-registry-login" $security.registryLoginSecret
    "anabranch-http-tls" $security.httpTls.secret
    "anabranch-oidc" $security.oidc.consoleSecret
    "anabranch-bucket" .Values.bucket.credentialsSecret
    "anabranch-monitoring" .Values.monitoring.loginSecret }}
  {{- range $key, $object := .objects }}
    {{- $text := toJson $object }}
    {{- /* In two steps, since one Secret may be given the usual name of another. */}}
    {{- range $usual, $_ := $names }}{{ $text = replace (quote $usual) (print "<" $usual ">") $text }}{{ end }}
    {{- range $usual, $name := $names }}{{ $text = replace (print "<" $usual ">") (quote $name) $text }}{{ end }}
    {{- $_ := set $.objects $key (fromJson $text) }}
  {{- end }}
{{- end }}

{{/* Puts the objects in the release's namespace. The two that belong to none get its name in their own. */}}
{{- define "anabranch.namespace" }}
  {{- $namespace := .Release.Namespace }}
  {{- $_ := unset .objects "Namespace/anabranch" }}
  {{- range .objects }}
    {{- if hasPrefix "ClusterRole" .kind }}
      {{- $_ := set .metadata "name" (print .metadata.name "-" $namespace) }}
      {{- with .roleRef }}{{ $_ := set . "name" (print .name "-" $namespace) }}{{ end }}
    {{- else }}
      {{- $_ := set .metadata "namespace" $namespace }}
    {{- end }}
    {{- range .subjects }}{{ $_ := set . "namespace" $namespace }}{{ end }}
  {{- end }}
{{- end }}

{{/* A Job that sets the bucket's URL, with the CLI as .broker's pods have it set up. */}}
{{- define "anabranch.bucket" }}
{{- $pod := .broker.spec.template.spec }}
{{- $container := pick (first $pod.containers) "image" "imagePullPolicy" "envFrom" "securityContext" }}
{{- $mounts := list }}
{{- range (first $pod.containers).volumeMounts }}{{ if has .name (list "tls" "admin") }}{{ $mounts = append $mounts . }}{{ end }}{{ end }}
{{- $volumes := list }}
{{- range $pod.volumes }}{{ if has .name (list "tls" "admin") }}{{ $volumes = append $volumes . }}{{ end }}{{ end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: anabranch-set-bucket
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- pick $pod "securityContext" "imagePullSecrets" "nodeSelector" "tolerations" | toYaml | nindent 6 }}
      volumes: {{ toJson $volumes }}
      containers:
        - name: set-bucket
          args: [configs, --alter, --broker-defaults, --add-config, {{ print "remote.storage.url=" .Values.bucket.url | quote }}]
          volumeMounts: {{ toJson $mounts }}
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          {{- toYaml $container | nindent 10 }}
{{- end }}
