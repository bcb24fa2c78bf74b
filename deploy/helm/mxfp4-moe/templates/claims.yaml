{{- range $name, $volume := .Values.volumes }}
{{- if not $volume.source }}
{{- if and (gt (mul $.Values.nodes $.Values.replicas) 1) (ne $volume.accessMode "ReadWriteMany") }}
  {{- fail (printf "pods on several nodes cannot share a ReadWriteOnce claim; set volumes.%s.accessMode to ReadWriteMany, or give volumes.%s.source" $name $name) }}
{{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "mxfp4-moe.labels" $ | nindent 4 }}
  {{- if eq $name "models" }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  accessModes: [{{ $volume.accessMode }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $volume.size }}
{{- end }}
{{- end }}
