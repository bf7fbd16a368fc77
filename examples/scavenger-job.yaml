# A batch of CPU work that runs on whatever the GPU pods of a node leave, and that no scheduler sees.
# It needs a policy such as first-policy.yaml. Evicted pods are replaced, and do not count against backoffLimit.
apiVersion: batch/v1
kind: Job
metadata:
  name: scavengers
spec:
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: scavengers
      annotations:
        gpu-backfill.io/intent: scavenger
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            # Every container needs a memory limit. Without one, its request becomes the limit.
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 256Mi}
