{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "mxfp4-moe.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # The start-up probe's time, and half an hour to pull the image.
  progressDeadlineSeconds: {{ add .Values.startupSeconds 1800 }}
  # A new pod needs the GPUs that an old one holds.
  strategy:
    {{- if gt (int .Values.replicas) 1 }}
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "mxfp4-moe.selector" . | nindent 6 }}
  template: {{- include "mxfp4-moe.server" . | nindent 4 }}
{{- end }}
