# An engine with kvtide beside it. Needs Kubernetes 1.29, for a sidecar that starts before the
# engine and stops after it. Replace both images with your own.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvtide-snapshots
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: engine
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
spec:
  # Time for the sidecar to park what is live.
  terminationGracePeriodSeconds: 120
  # The socket is its owner's alone, so both containers run as one user.
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    runAsNonRoot: true
    fsGroup: 1000
  initContainers:
    - name: kvtide
      image: kvtide-server
      imagePullPolicy: IfNotPresent
      restartPolicy: Always
      args:
        - --listen=unix:/run/kvtide/kvtide.sock
        - --memory=4GiB
        - --store=/var/lib/kvtide
        # Prometheus comes to the pod's address. Keep others away with a NetworkPolicy.
        - --metrics=0.0.0.0:9464
        - --public-metrics
      ports:
        - {name: metrics, containerPort: 9464}
      startupProbe:
        exec:
          command: [kvtide-server, "--probe=unix:/run/kvtide/kvtide.sock"]
        periodSeconds: 1
        timeoutSeconds: 3
        failureThreshold: 60
      livenessProbe:
        exec:
          command: [kvtide-server, "--probe=unix:/run/kvtide/kvtide.sock"]
        periodSeconds: 10
        timeoutSeconds: 3
        failureThreshold: 6
      resources:
        limits:
          memory: 5Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: socket, mountPath: /run/kvtide}
        - {name: snapshots, mountPath: /var/lib/kvtide}
  containers:
    - name: engine
      image: your-engine  # It connects to unix:/run/kvtide/kvtide.sock.
      volumeMounts:
        - {name: socket, mountPath: /run/kvtide}
  volumes:
    - name: socket
      emptyDir: {}
    - name: snapshots
      persistentVolumeClaim:
        claimName: kvtide-snapshots
