{{- if not (has (int .Values.replicas) (list 1 3 5)) }}
{{- fail "replicas: use 1, 3 or 5" }}
{{- end }}
{{- if not (or .Values.callersSecret .Values.allowUnauthenticated) }}
{{- fail "callersSecret: name a Secret, or set allowUnauthenticated" }}
{{- end }}
{{- if and .Values.callers (not .Values.callersSecret) }}
{{- fail "callers: they would mean nothing with no authentication; name a callersSecret" }}
{{- end }}
{{- range .Values.callers }}
{{- if and $.Values.generateSecrets (has .name (list "nodes" "admin" "viewer")) }}
{{- fail (printf "callers: the generated Secret has a caller called %s; choose another name" .name) }}
{{- end }}
{{- end }}
{{- $placement := include "fleetcap.placement" . }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- if and (eq $placement "apart") (not $affinity.podAntiAffinity) }}
{{- $own := dict "matchLabels" (include "fleetcap.selector" . | fromYaml) }}
{{- $terms := list (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $own) }}
{{- $_ := set $affinity "podAntiAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
  annotations: {fleetcap/placement: {{ $placement }}}
spec:
  serviceName: {{ .Release.Name }}-peers
  replicas: {{ .Values.replicas }}
  # Founding needs every node, so none can wait for another to be ready.
  podManagementPolicy: Parallel
  # Time for a restarted node to catch up before the next one goes.
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "fleetcap.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleetcap.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "fleetcap.pod" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}
      # Longer than --stop-wait. A node that the cluster can spare stops at once.
      terminationGracePeriodSeconds: 630
      {{- with $affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: {{ .Values.spreadAcrossMachines }}
          labelSelector:
            matchLabels: {{- include "fleetcap.selector" . | nindent 14 }}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "fleetcap.selector" . | nindent 14 }}
      containers:
        - name: node
          {{- include "fleetcap.image" . | nindent 10 }}
          # Nothing here depends on replicas, so a change to that restarts no pod.
          args:
            - serve
            - --node-id=$(POD_NAME)
            - --stateful-set={{ .Release.Name }}
            - --advertise=$(POD_NAME).{{ .Release.Name }}-peers.{{ .Release.Namespace }}.svc:7400
            - --listen=[::]:7400
            - --http-listen=[::]:7401
            - --stop-wait=10m
            - --data-dir=/data
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.tlsSecret }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --tls-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.callersSecret }}
            - --auth-file=/secrets/callers/callers.yaml
            - --auth-file=/values/callers.yaml
            - {{ include "fleetcap.audience" . | printf "--token-audience=%s" | quote }}
            {{- else }}
            - --allow-unauthenticated
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # For `kubectl exec`. With no quorum the Service has no endpoint, and the node itself answers.
            - {name: FLEETCAP_SERVER, value: "127.0.0.1:7400,{{ include "fleetcap.host" . }}:7400"}
            {{- include "fleetcap.clientVariables" . | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: http, containerPort: 7401}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
            terminationGracePeriodSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            # A node that has hung would not heed SIGTERM.
            terminationGracePeriodSeconds: 10
          # An election must not take every node out of the Service, so this allows for several.
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: client, mountPath: /secrets/client, readOnly: true}
            - {name: values, mountPath: /values, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.callersSecret }}
            - {name: callers, mountPath: /secrets/callers, readOnly: true}
            {{- end }}
      volumes:
        {{- include "fleetcap.clientVolume" . | nindent 8 }}
        - name: values
          configMap: {name: {{ .Release.Name }}-files}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.callersSecret }}
        - name: callers
          secret: {secretName: {{ quote . }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
