apiVersion: apps/v1
kind: Deployment
metadata:
  name: monsoon-worker
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
    spec:
      # On SIGTERM a worker hands its tasks' work back at once, and waits for their --grace and outputs.
      terminationGracePeriodSeconds: 90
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
        - name: worker
          image: monsoon
          imagePullPolicy: IfNotPresent
          command: [monsoon]
          args:
            - worker
            - --cluster=/etc/monsoon/cluster.json
            - --state=/var/lib/monsoon/worker
            - --http=0.0.0.0:7480
            - --slots=1
            - --cores=$(MONSOON_CORES)
          env:
            # Otherwise a task would count the whole node's cores as its own.
            - name: MONSOON_CORES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - {name: OMP_NUM_THREADS, value: "$(MONSOON_CORES)"}
            - {name: HOME, value: /var/lib/monsoon}
          ports:
            - {name: http, containerPort: 7480}
          resources:
            requests: {cpu: "2", memory: 4Gi}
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
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: monsoon-cluster, defaultMode: 288} # 0440
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # PyTorch's data loaders need more than a container's 64 MB.
        - {name: shm, emptyDir: {medium: Memory}}
