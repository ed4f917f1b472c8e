# One 8-GPU node: vLLM with eight data-parallel ranks, and the router beside it. It needs no Redis and no rights.
# It starts only once the Secret kvrouter exists: docs/deploying.md shows how to make it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-node}
spec:
  selector: {matchLabels: {app: vllm-node}}
  strategy: {type: Recreate}
  template:
    metadata: {labels: {app: vllm-node}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 190
      # With restartPolicy Always it runs beside the router, and is stopped only after that has drained.
      initContainers:
        - name: vllm
          restartPolicy: Always
          image: vllm/vllm-openai
          args:
            - Qwen/Qwen3-8B
            - --host=127.0.0.1
            - --data-parallel-size=8
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: kvrouter, key: hf-token, optional: true}}
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      containers:
        - name: kvrouter
          image: kvrouter  # build it with config/docker/Dockerfile
          args:
            - serve
            - --host=0.0.0.0
            - --prometheus-host=0.0.0.0
            - --worker-urls=http://127.0.0.1:8000
            - --slo-ttft-ms=3000
            - --slo-tpot-ms=50
          env:
            - name: KVROUTER_API_KEY
              valueFrom: {secretKeyRef: {name: kvrouter, key: api-key}}
            - name: KVROUTER_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: kvrouter, key: admin-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: kvrouter, key: hf-token, optional: true}}
          ports:
            - {name: api, containerPort: 30000}
            - {name: operator, containerPort: 29000}
          readinessProbe: {httpGet: {path: /ready, port: 30000}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: 29000}, timeoutSeconds: 5}
          # Until the Service has stopped sending requests here.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 6Gi}}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: vllm-node}
spec:
  selector: {app: vllm-node}
  ports:
    - {name: api, port: 80, targetPort: api}
---
# KV events carry prompts' token ids, and vLLM publishes them on every address.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm-node}
spec:
  podSelector: {matchLabels: {app: vllm-node}}
  ingress:
    - ports: [{port: 30000}, {port: 29000}]
