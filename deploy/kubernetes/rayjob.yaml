# One fit on two GPUs, in a cluster that is removed afterwards.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: eyespot-fit
spec:
  # Ray gives a driver that reserves no core one thread. Without that, it takes the head pod's.
  entrypoint: >-
    env -u OMP_NUM_THREADS
    eyespot fit /shared/photos --labels /shared/labels.csv --out /shared/runs/a
    --preset standard --workers 2 --device cuda --register photos
  # Each retry gets a new cluster, and resumes from the last checkpoint.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: eyespot-shared}
          containers:
            - name: ray
              image: &image registry.example.com/eyespot:gpu
              envFrom: &settings
                - configMapRef: {name: eyespot}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              livenessProbe: &alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                timeoutSeconds: 5
                failureThreshold: 30
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                timeoutSeconds: 5
                failureThreshold: 10
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                envFrom: *settings
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                livenessProbe: *alive
                readinessProbe: *alive
