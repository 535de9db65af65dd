# Needs the Secrets monsoon-scheduler and monsoon-cluster; see docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: monsoon
    includeSelectors: true
resources:
  - scheduler.yaml
  - server.yaml
  - worker.yaml
