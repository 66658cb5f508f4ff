# A throw-away certificate authority, and an identity for each component.
new_certificate() {
  local name=$1
  shift
  openssl req -x509 -days 365 -noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
    -keyout "$PKI/$name.key" -out "$PKI/$name.crt" "$@" 2> /dev/null
}

# identity NAME SUBJECT [ADDRESSES]: a certificate, and a kubeconfig that uses it.
identity() {
  local NAME=$1
  new_certificate "$NAME" -subj "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=critical,CA:FALSE \
    -addext extendedKeyUsage=clientAuth,serverAuth ${3:+-addext "subjectAltName=$3"}
  fill_in "$HERE/kubeconfig.yaml" > "$PKI/$NAME.conf"
}

make_certificates() {
  mkdir "$PKI"
  new_certificate ca -subj /CN=kubetrain-development -addext keyUsage=critical,digitalSignature,keyCertSign
  new_certificate tokens -subj /CN=service-account-tokens
  identity apiserver /CN=kube-apiserver "IP:$CONTROL_IP,IP:${SERVICE_RANGE%.*}.1,DNS:kubernetes.default.svc"
  identity admin /O=system:masters/CN=admin
  local name
  for name in kube-controller-manager kube-scheduler kube-proxy; do identity "$name" "/CN=system:$name"; done
  for name in "${NODES[@]}"; do identity "$name" "/O=system:nodes/CN=system:node:$name" "IP:$(node_ip "$name")"; done
}
