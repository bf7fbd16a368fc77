{{- define "gpu-backfill.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  qps: {{ int .Values.scheduler.qps }}
  burst: {{ int .Values.scheduler.burst }}
enableProfiling: false
leaderElection:
  leaderElect: true
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: {{ include "gpu-backfill.fullname" . }}
  leaseDuration: 12s
  renewDeadline: 8s
  retryPeriod: 1s
# Sampling comes before the extender, which could refuse the whole sample while another node has room.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: gpu-backfill
    plugins:
      # It runs for every node, and a pod that names one never reaches a scheduler.
      filter:
        disabled:
          - name: NodeName
      # These spread pods by free CPU, against the extender's ranking.
      score:
        disabled:
          - name: NodeResourcesFit
          - name: NodeResourcesBalancedAllocation
    pluginConfig:
      - name: DefaultPreemption
        args:
          minCandidateNodesPercentage: 100
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    # The refusal of an ignorable extender is discarded, and the pod bound anyway.
    ignorable: false
    httpTimeout: 10s
{{- end -}}
