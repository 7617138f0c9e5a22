# An endpoint that follows a registry alias. Clients send a token from the Secret of the same name.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: eyespot-endpoint
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: eyespot
        import_path: cluster.serve:application
        route_prefix: /
        args:
          model: models:/photos@champion
          hosts: [eyespot-endpoint-serve-svc]  # and any other name that clients use
          min_replicas: 2
          max_replicas: 8
          cpus: 1
  rayClusterConfig:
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
              image: &image registry.example.com/eyespot:cpu
              envFrom: &settings
                - configMapRef: {name: eyespot}
              env: &token
                - name: EYESPOT_TOKEN
                  valueFrom:
                    secretKeyRef: {name: eyespot-endpoint, key: token}
                # Without this key in the Secret, writes are disabled.
                - name: EYESPOT_WRITE_TOKEN
                  valueFrom:
                    secretKeyRef: {name: eyespot-endpoint, key: write-token, optional: true}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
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
      - groupName: serve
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
                env: *token
                ports:
                  - {name: serve, containerPort: 8000}
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                livenessProbe: *alive
                # A pod gets traffic once the model answers through it.
                readinessProbe:
                  httpGet: {path: /v1/ready, port: 8000}
                  periodSeconds: 5
                  timeoutSeconds: 5
