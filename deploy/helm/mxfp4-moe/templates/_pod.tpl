{{/* A pod template. It takes the chart's context and a role: "server" answers requests, and "worker" joins one. */}}
{{- define "mxfp4-moe.pod" -}}
{{- $gpus := dict "limits" (dict (printf "%s.com/gpu" .Values.gpu.vendor) .Values.gpu.count) -}}
metadata:
  labels:
    {{- include "mxfp4-moe.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
  {{- with .Values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # Or a Service named vllm would set VLLM_PORT, which vLLM reads, to a URL.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 60
  {{- range $key, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "runtimeClassName" "tolerations" }}
  {{- with $value }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .Values.engine }}
      image: {{ required "set image to one built from deploy/Dockerfile" .Values.image | quote }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      args: {{- include "mxfp4-moe.args" . | trim | nindent 8 }}
      env: {{- include "mxfp4-moe.env" .Values | trim | nindent 8 }}
      resources: {{- merge $gpus (deepCopy (.Values.resources | default dict)) | toYaml | nindent 8 }}
      {{- with .Values.securityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - { name: models, mountPath: /models }
        - { name: cache, mountPath: /cache }
        - { name: shared-memory, mountPath: /dev/shm }
      {{- if eq .role "server" }}
      ports:
        - { name: http, containerPort: 8000 }
      # SGLang generates a token to answer /health, so probes get 30 seconds.
      startupProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 10
        timeoutSeconds: 30
        failureThreshold: {{ div (add .Values.startupSeconds 9) 10 }}
      readinessProbe:
        httpGet: { path: {{ ternary "/ready" "/health" (eq .Values.engine "sglang") }}, port: http }
        periodSeconds: 10
        timeoutSeconds: 30
      livenessProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 30
        timeoutSeconds: 30
        failureThreshold: 4
      {{- end }}
  volumes:
    {{- range $name, $volume := .Values.volumes }}
    - name: {{ $name }}
      {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (printf "%s-%s" $.Release.Name $name)) }}
      {{- $volume.source | default $claim | toYaml | nindent 6 }}
    {{- end }}
    - name: shared-memory
      emptyDir: { medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }} }
{{- end }}

{{- define "mxfp4-moe.server" -}}
{{ include "mxfp4-moe.pod" (dict "role" "server" "Values" .Values "Release" .Release "Chart" .Chart) }}
{{- end }}

{{- define "mxfp4-moe.worker" -}}
{{ include "mxfp4-moe.pod" (dict "role" "worker" "Values" .Values "Release" .Release "Chart" .Chart) }}
{{- end }}
