# Only for the StatefulSet's sake: a server tells the scheduler its pod's address.
apiVersion: v1
kind: Service
metadata:
  name: monsoon-server
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: server
  ports:
    - {name: tensors, port: 7401, targetPort: tensors}
---
# A server that is evicted needs another to drain to.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: monsoon-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: server
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: monsoon-server
spec:
  serviceName: monsoon-server
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/component: server
    spec:
      terminationGracePeriodSeconds: 120
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/component: server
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
        - name: server
          image: monsoon
          imagePullPolicy: IfNotPresent
          command: [monsoon]
          args:
            - server
            - --cluster=/etc/monsoon/cluster.json
            - --state=/var/lib/monsoon/server
            - --listen=0.0.0.0:7401
            - --http=0.0.0.0:7480
            # Below the pod's limit, and below its grace period.
            - --memory=3G
            - --drain-timeout=110
          ports:
            - {name: tensors, containerPort: 7401}
            - {name: http, containerPort: 7480}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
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
      volumes:
        - name: keys
          secret: {secretName: monsoon-cluster, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
