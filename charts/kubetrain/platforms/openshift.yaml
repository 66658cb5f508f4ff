# Read from OpenShift's `restricted-v2` and its docs. It has not run on OpenShift.
podMonitorPerJob: true  # Monitoring for user-defined projects keeps each monitor to its own namespace.
profiles:
  default:
    podTemplate:
      spec:
        securityContext:
          runAsUser: null  # Each namespace has its own range of ids, and OpenShift fills them in.
