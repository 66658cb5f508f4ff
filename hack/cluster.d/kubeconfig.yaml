apiVersion: v1
kind: Config
clusters:
  - name: kubetrain
    cluster: {server: "https://@CONTROL_IP@:6443", certificate-authority: "@PKI@/ca.crt"}
users:
  - name: "@NAME@"
    user: {client-certificate: "@PKI@/@NAME@.crt", client-key: "@PKI@/@NAME@.key"}
contexts:
  - name: kubetrain
    context: {cluster: kubetrain, user: "@NAME@"}
current-context: kubetrain
