apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# The queries in autoscaling.yaml hard-code this namespace.
namespace: sigmaserve

resources:
  - namespace.yaml
  - volume.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - scraping.yaml # Requires the Prometheus Operator.
  - autoscaling.yaml # Requires KEDA.

# Uncomment these lines to enable jobs, and to scale on the waiting ones.
# components:
#   - postgresql

images:
  - name: sigmaserve
    newName: registry.example.com/sigmaserve
    newTag: 0.1.0-cuda

# There is no default API key. Git ignores secret.env, which holds SIGMASERVE_API_KEY=... and, if needed, HF_TOKEN=...
secretGenerator:
  - name: sigmaserve
    envs: [secret.env]
    options:
      disableNameSuffixHash: true # scraping.yaml refers to it by name.
