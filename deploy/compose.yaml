# A Ray head, workers, MLflow and a model server on one machine. deploy/README.md has the steps.
name: eyespot

x-eyespot: &eyespot
  image: eyespot:cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 2gb
  volumes:
    - ${EYESPOT_SHARED:?Name a folder that user 1000 can write to}:/shared
  environment: &environment
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Make one with openssl rand -hex 32}
    MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  mlflow:
    <<: *eyespot
    command: >-
      mlflow server --host=0.0.0.0 --port=5000 --workers=2
      --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri=sqlite:////shared/mlflow.db
      --artifacts-destination=/shared/mlflow-artifacts
    environment: {}
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:5000/health')"]
      start_period: 60s

  head:
    <<: *eyespot
    command: ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0
    ports: ["127.0.0.1:8265:8265"]
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      test: [CMD, ray, health-check, --address=head:6379]
      start_period: 60s

  worker:
    <<: *eyespot
    command: ray start --block --address=head:6379 --num-cpus=2
    depends_on:
      head: {condition: service_healthy}
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "2", memory: 8G}

  serve:
    <<: *eyespot
    profiles: [serve]
    command: eyespot serve ${EYESPOT_MODEL:-/shared/runs/a} --host 0.0.0.0 --allow-host serve
    environment:
      <<: *environment
      EYESPOT_TOKEN: ${EYESPOT_TOKEN:?Make one with openssl rand -hex 32}
      EYESPOT_WRITE_TOKEN: ${EYESPOT_WRITE_TOKEN:?Make another with openssl rand -hex 32}
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:8000/v1/ready')"]
      start_period: 60s
