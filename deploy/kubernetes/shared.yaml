# What the other manifests need first: a folder that every pod sees, and the tracking server.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: eyespot-shared
spec:
  # Needs a storage class with file locks and atomic renames, such as NFS 4 or CephFS.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: eyespot
data:
  MLFLOW_TRACKING_URI: http://mlflow.example.com:5000
