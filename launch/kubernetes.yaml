# vpntk under torchrun, with one pod on each node:  kubectl apply -f launch/kubernetes.yaml
# Set the image, the arguments, the volume claim and the GPUs of a node. The number of nodes stands three times.
# A pod that fails is made again, and the command goes on where it stopped.
apiVersion: v1
kind: Service
metadata:
  name: vpntk
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: vpntk
  ports:
    - name: torchrun
      port: 29500
---
# Ranks exchange un-noised sums with no authentication, so only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vpntk
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vpntk
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: vpntk
---
apiVersion: batch/v1
kind: Job
metadata:
  name: vpntk
spec:
  completionMode: Indexed
  completions: 2  # nodes
  parallelism: 2  # nodes
  # One lost rank ends every pod, so each index has its own count of tries.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  # Never two pods of one index at once.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vpntk
    spec:
      restartPolicy: Never
      subdomain: vpntk
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # This user must own the volume's folder. An fsGroup would open the private folders to its group.
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vpntk
          image: registry.example.org/vpntk:latest
          command: [/opt/vpntk/launch/several-nodes.sh]
          args: [run, /data/images, --out, /data/out, --epsilon, "1", --classes, "benign,malignant"]
          env:
            - name: NODES
              value: "2"  # nodes
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # The pod of index 0, under the Service's name.
            - name: HEAD
              value: vpntk-0.vpntk
          ports:
            - containerPort: 29500
          resources:
            requests:
              cpu: "64"
              memory: 128Gi
            limits:
              nvidia.com/gpu: 8
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # ReadWriteMany. It holds the images, the output, and the register of ledgers.
        - name: data
          persistentVolumeClaim:
            claimName: vpntk-data
        # For NCCL between the GPUs of a node.
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 4Gi
