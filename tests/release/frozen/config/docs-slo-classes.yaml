slo_classes:
  interactive: {ttft_ms: 1000, tpot_ms: 40, priority: 1}
  batch: {ttft_ms: 120000, tpot_ms: 200, priority: -1}
