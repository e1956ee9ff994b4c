# One Job for each worker, so that a pod and its node get no other worker's key.
# Fill in WORKER, IMAGE and DIGEST with envsubst: see docs/deployment.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: worker-${WORKER}
  namespace: gradward
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed  # Never two pods under one certificate.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradward, app.kubernetes.io/component: worker}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Workers on one node fail, and are broken into, together. So is a server that shares a node with one.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: gradward}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # Lets that group read the secret.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: ${IMAGE}@sha256:${DIGEST}
          command: [python, -m, worker, "gradward-server:7420", /run/secrets/credentials]
          env:
            - name: OMP_NUM_THREADS  # Or torch would start a thread for each of the node's cores.
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "1", memory: 2Gi}
          # A connection to port 7420 (1CFC) is open (01). A worker that works or waits for a quorum has one, and
          # one that hangs loses it. The limit is 70 minutes, beyond the hour that a worker waits for the server.
          readinessProbe:
            exec: {command: [grep, -qs, ":1CFC 01 ", /proc/net/tcp, /proc/net/tcp6]}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [grep, -qs, ":1CFC 01 ", /proc/net/tcp, /proc/net/tcp6]}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 420
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}  # For a DataLoader's processes.
            - {name: credentials, mountPath: /run/secrets/credentials, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: credentials, secret: {secretName: "${WORKER}", defaultMode: 0400}}
