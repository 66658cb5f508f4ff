"""The Grafana dashboards, as code. `make generate` writes them into the chart."""

import warnings

# The SDK prefers its second dashboard model, which older releases of Grafana cannot load.
warnings.filterwarnings("ignore", "Prefer using dashboardv2")
