{{- if not (has (int .Values.replicas) (list 1 3 5)) }}
{{- fail "replicas: use 1, 3 or 5" }}
{{- end }}
{{- if not (or .Values.callersSecret .Values.allowUnauthenticated) }}
{{- fail "callersSecret: name a Secret, or set allowUnauthenticated" }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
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
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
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
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --node-id=$(POD_NAME)
            - --listen=0.0.0.0:7400
            - --http-listen=0.0.0.0:7401
            - --data-dir=/data
            - --log-format={{ .Values.logFormat }}
            {{- range $ordinal := until (int .Values.replicas) }}
            {{- $pod := printf "%s-%d" $.Release.Name $ordinal }}
            - --peer={{ $pod }}={{ $pod }}.{{ $.Release.Name }}-peers.{{ $.Release.Namespace }}.svc:7400
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --tls-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.callersSecret }}
            - --auth-file=/secrets/callers/callers.yaml
            {{- else }}
            - --allow-unauthenticated
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: http, containerPort: 7401}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # An election must not take every node out of the Service, so this allows for several.
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.callersSecret }}
            - {name: callers, mountPath: /secrets/callers, readOnly: true}
            {{- end }}
      volumes:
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
