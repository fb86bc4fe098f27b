# For replicas outside Kubernetes. List each replica as a target, not the load balancer.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: sigmaserve
    authorization:
      # A file in this directory that contains only the API key.
      credentials_file: api-key
    static_configs:
      - targets: ["127.0.0.1:8001", "127.0.0.1:8002"]
