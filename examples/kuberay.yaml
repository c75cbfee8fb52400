# GRPO on two pods of eight GPUs. It needs the KubeRay operator, an image with rlcore[ray] and rlcore-fsdp,
# and a ReadWriteMany volume claim named "shared" that holds the data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlcore-grpo
spec:
  entrypoint: >-
    rlcore run grpo launcher=ray launcher.workers=16 launcher.wait_s=900
    model.path=Qwen/Qwen3-8B data.train_files=/shared/train.parquet reward.function=math
    device=cuda trainer.output_dir=/shared/runs/grpo
  # `ray job stop` kills the run this many seconds after its SIGTERM. The default of 3 is too short for a save.
  # Deleting the RayJob or its pods sends the run no signal, so stop the job first.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  backoffLimit: 3  # each retry goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}  # the head only controls
      template:
        spec:
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: shared}}
          containers:
            - name: head
              image: &image your-registry/rlcore:latest
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              resources:
                limits: {cpu: 16, memory: 64Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                securityContext:
                  capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
                resources:
                  # Without an RDMA device, NCCL falls back to TCP between pods, which is much slower.
                  # Its name depends on the cluster's device plugin: `kubectl describe node` lists it.
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8, rdma/ib: 1}
