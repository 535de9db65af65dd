# The name in the keys. Its address stays when the pod's changes.
apiVersion: v1
kind: Service
metadata:
  name: monsoon-scheduler
spec:
  selector:
    app.kubernetes.io/component: scheduler
  # Nodes should be back as soon as it listens, not a probe later.
  publishNotReadyAddresses: true
  ports:
    - {name: control, port: 7400, targetPort: control}
    - {name: http, port: 7480, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: monsoon-scheduler
spec:
  serviceName: monsoon-scheduler
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/component: scheduler
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: monsoon
          imagePullPolicy: IfNotPresent
          command: [monsoon]
          args:
            - scheduler
            - --keys=/etc/monsoon/scheduler.json
            - --state=/var/lib/monsoon/scheduler
            - --listen=0.0.0.0:7400
            - --http=0.0.0.0:7480
            - --http-names=monsoon-scheduler
            # A node takes 5 s to give up a connection to a pod that has vanished.
            - --node-timeout=15
          env:
            # For `kubectl exec`.
            - {name: MONSOON_CLUSTER, value: /var/lib/monsoon/scheduler/cluster.json}
          ports:
            - {name: control, containerPort: 7400}
            - {name: http, containerPort: 7480}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/monsoon, readOnly: true}
            - {name: state, mountPath: /var/lib/monsoon}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: monsoon-scheduler, defaultMode: 288} # 0440
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
