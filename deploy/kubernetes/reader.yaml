# Holds the run's folder for an hour, read-only, so that it can be copied out once the server has ended.
# Fill in IMAGE and DIGEST with envsubst: see docs/deployment.md.
apiVersion: v1
kind: Pod
metadata:
  name: reader
  namespace: gradward
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: reader
      image: ${IMAGE}@sha256:${DIGEST}
      command: [sleep, "3600"]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: "1", memory: 128Mi}
      readinessProbe:
        exec: {command: [test, -r, /var/lib/gradward/run/audit.jsonl]}
      volumeMounts:
        - {name: run, mountPath: /var/lib/gradward, readOnly: true}
  volumes:
    - {name: run, persistentVolumeClaim: {claimName: gradward-run, readOnly: true}}
