# Fill in IMAGE and DIGEST with envsubst: see docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gradward-run
  namespace: gradward
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gradward-server
  namespace: gradward
spec:
  selector: {app.kubernetes.io/component: server}
  ports: [{name: grpc, port: 7420}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gradward-server
  namespace: gradward
spec:
  backoffLimit: 20
  podReplacementPolicy: Failed  # The next pod starts once the last has saved its checkpoint.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob  # Wrong settings do not mend themselves.
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradward, app.kubernetes.io/component: server}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # To finish the step and save a checkpoint.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # Lets that group write the volume, and read the secrets.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: ${IMAGE}@sha256:${DIGEST}
          ports: [{name: grpc, containerPort: 7420}]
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
          # The port opens once the checkpoint is loaded. A connection without TLS leaves nothing in the audit log.
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 5, failureThreshold: 120}
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 10, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: grpc}, periodSeconds: 30, timeoutSeconds: 5, failureThreshold: 10}
          volumeMounts:
            - {name: run, mountPath: /var/lib/gradward}
            - {name: tmp, mountPath: /tmp}
            - {name: job, mountPath: /etc/gradward, readOnly: true}
            - {name: credentials, mountPath: /run/secrets/credentials, readOnly: true}
            - {name: signing, mountPath: /run/secrets/signing, readOnly: true}
      volumes:
        - {name: run, persistentVolumeClaim: {claimName: gradward-run}}
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
        - {name: job, configMap: {name: job}}
        - {name: credentials, secret: {secretName: hub, defaultMode: 0400}}
        - {name: signing, secret: {secretName: signing, defaultMode: 0400}}
