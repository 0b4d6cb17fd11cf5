# The Grafana dashboard, row by row. Queries are keyed by their legend, and $ours picks this release and the chosen models.
- row: Traffic
  panels:
    - title: Requests
      unit: reqps
      queries:
        "{{model}} {{outcome}}": sum by (model, outcome) (rate(baton_requests_total{$ours}[$__rate_interval])) > 0
    - title: Tokens per second
      unit: short
      queries:
        "{{model}} prompt": sum by (model) (rate(baton_prompt_tokens_total{$ours}[$__rate_interval]))
        "{{model}} output": sum by (model) (rate(baton_generation_tokens_total{$ours}[$__rate_interval]))
    - title: Denoising steps per second
      unit: short
      queries:
        "{{model}}": sum by (model) (rate(baton_rank_denoise_steps_total{$ours}[$__rate_interval]))
    - title: Open requests
      unit: short
      queries:
        "{{model}} running": sum by (model) (baton_requests_running{$ours})
        "{{model}} waiting": sum by (model) (baton_requests_waiting{$ours})

- row: Latency
  panels:
    - title: First token
      unit: s
      queries:
        "{{model}} p50": histogram_quantile(0.5, sum by (model, le) (rate(baton_time_to_first_token_seconds_bucket{$ours}[$__rate_interval])))
        "{{model}} p95": histogram_quantile(0.95, sum by (model, le) (rate(baton_time_to_first_token_seconds_bucket{$ours}[$__rate_interval])))
    - title: Gap between tokens
      unit: s
      queries:
        "{{model}} p50": histogram_quantile(0.5, sum by (model, le) (rate(baton_inter_token_latency_seconds_bucket{$ours}[$__rate_interval])))
        "{{model}} p95": histogram_quantile(0.95, sum by (model, le) (rate(baton_inter_token_latency_seconds_bucket{$ours}[$__rate_interval])))
    - title: Whole request, p95
      unit: s
      queries:
        "{{model}}": histogram_quantile(0.95, sum by (model, le) (rate(baton_e2e_request_latency_seconds_bucket{$ours}[$__rate_interval])))
    - title: Queue and stages, p95
      unit: s
      queries:
        "{{model}} queue": histogram_quantile(0.95, sum by (model, le) (rate(baton_request_queue_time_seconds_bucket{$ours}[$__rate_interval])))
        "{{model}} {{stage}}": histogram_quantile(0.95, sum by (model, stage, le) (rate(baton_request_stage_time_seconds_bucket{$ours}[$__rate_interval])))

- row: Ranks
  panels:
    - title: Cache use
      unit: percentunit
      queries:
        "{{role}} {{rank}}": baton_rank_cache_usage_ratio{$ours}
    - title: Backlog, at the measured speed
      unit: s
      queries:
        "{{stage}} {{rank}}": baton_rank_backlog{$ours} / baton_rank_speed{$ours}
    - title: Time in steps
      unit: percentunit
      queries:
        "{{role}} {{rank}}": rate(baton_rank_step_seconds_sum{$ours}[$__rate_interval])
    - title: Requests in a step
      unit: short
      queries:
        "{{role}} {{rank}}": rate(baton_rank_batch_size_sum{$ours}[$__rate_interval]) / rate(baton_rank_batch_size_count{$ours}[$__rate_interval])

- row: Handoffs and prefixes
  panels:
    - title: Handoff traffic
      unit: Bps
      queries:
        "{{model}} {{transport}}": sum by (model, transport) (rate(baton_handoff_bytes_total{$ours}[$__rate_interval]))
    - title: Handoff time, p95
      unit: s
      queries:
        "{{model}} {{transport}}": histogram_quantile(0.95, sum by (model, transport, le) (rate(baton_handoff_seconds_bucket{$ours}[$__rate_interval])))
    - title: Prompt tokens found in a cache
      unit: percentunit
      queries:
        "{{model}}": sum by (model) (rate(baton_cached_prompt_tokens_total{$ours}[$__rate_interval])) / sum by (model) (rate(baton_prompt_tokens_total{$ours}[$__rate_interval]))

- row: Cache tiers
  panels:
    - title: Tokens restored per second
      unit: short
      queries:
        "{{model}} {{tier}}": sum by (model, tier) (rate(baton_rank_tier_hit_tokens_total{$ours}[$__rate_interval]))
    - title: Tier use
      unit: percentunit
      queries:
        "{{tier}} {{rank}}": baton_rank_tier_used_bytes{$ours} / baton_rank_tier_capacity_bytes{$ours}
    - title: Tier faults
      unit: short
      queries:
        "{{tier}} {{cause}}": sum by (tier, cause) (increase(baton_rank_tier_faults_total{$ours}[$__rate_interval]))

- row: Faults
  panels:
    - title: Ranks by state
      unit: short
      queries:
        "{{model}} {{role}} {{state}}": max by (model, role, state) (baton_ranks{$ours})
    - title: Restarts
      unit: short
      queries:
        "{{model}} {{role}}": sum by (model, role) (increase(baton_node_rank_restarts_total{$ours}[$__rate_interval]))
    - title: Retries
      unit: reqps
      queries:
        "{{model}} {{cause}}": sum by (model, cause) (rate(baton_retries_total{$ours}[$__rate_interval]))
