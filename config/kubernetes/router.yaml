# Three routers and a Redis, in front of this namespace's pods with the label app=vllm.
# It starts only once the Secret kvrouter exists: docs/deploying.md shows how to make it.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kvrouter}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kvrouter}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kvrouter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvrouter}
subjects:
  - {kind: ServiceAccount, name: kvrouter}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvrouter}
spec:
  replicas: 3
  selector: {matchLabels: {app: kvrouter}}
  template:
    metadata: {labels: {app: kvrouter}}
    spec:
      serviceAccountName: kvrouter
      terminationGracePeriodSeconds: 190
      containers:
        - name: kvrouter
          image: kvrouter  # build it with config/docker/Dockerfile
          args:
            - serve
            - --host=0.0.0.0
            - --prometheus-host=0.0.0.0
            - --service-discovery
            - --selector=app=vllm
            - --redis-url=redis://kvrouter-redis:6379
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
---
apiVersion: v1
kind: Service
metadata: {name: kvrouter}
spec:
  selector: {app: kvrouter}
  ports:
    - {name: api, port: 80, targetPort: api}
---
# It needs no volume: the routers write all of it again. Whoever can reach it can add workers, so only they may.
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvrouter-redis}
spec:
  selector: {matchLabels: {app: kvrouter-redis}}
  template:
    metadata: {labels: {app: kvrouter-redis}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7
          args: [--save, "", --maxmemory, 1gb]
          readinessProbe: {tcpSocket: {port: 6379}}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1536Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: kvrouter-redis}
spec:
  selector: {app: kvrouter-redis}
  ports:
    - {port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvrouter-redis}
spec:
  podSelector: {matchLabels: {app: kvrouter-redis}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: kvrouter}}}]
---
# KV events carry prompts' token ids, and vLLM's own key guards neither them nor all of its API.
# Workers reach one another on every port, since a KV transfer picks its ports as it runs.
# Keep both app=vllm labels here equal to the router's --selector.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvrouter-workers}
spec:
  podSelector: {matchLabels: {app: vllm}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: kvrouter}}
        - podSelector: {matchLabels: {app: vllm}}
