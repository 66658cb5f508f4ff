# Three images, which `make release` builds: the targets operator, trainer and runtime.
# A base image needs pip, apt and Python 3.11 or newer.
ARG OPERATOR_BASE=python:3.11-slim
ARG TRAINER_BASE=python:3.11-slim

# A stage of its own, so that an edit to pyproject.toml that leaves the dependencies alone reinstalls none.
FROM ${OPERATOR_BASE} AS requirements
COPY pyproject.toml hack/requirements.py /src/
RUN for image in operator runtime s3 trainer; do python /src/requirements.py $image > /$image.txt || exit; done


FROM ${OPERATOR_BASE} AS wheel
RUN pip install --no-cache-dir 'setuptools>=77'
COPY pyproject.toml /src/
COPY operator /src/operator
COPY trainer /src/trainer
# The readme is left empty so that editing it rebuilds nothing.
RUN touch /src/README.md && pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /wheel /src


FROM ${OPERATOR_BASE} AS operator
COPY --from=requirements /operator.txt /opt/build/requirements.txt
RUN pip install --no-cache-dir -r /opt/build/requirements.txt
COPY --from=wheel /wheel /opt/build/wheel
RUN pip install --no-cache-dir --no-deps /opt/build/wheel/*.whl
USER 65532:65532
ENTRYPOINT ["python", "-m", "kubetrain_operator"]


# An init container. It copies /opt/kubetrain into a pod whose image is the user's own, and fetches the source.
FROM ${OPERATOR_BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static git libnss-wrapper openssh-client \
    && rm -rf /var/lib/apt/lists/* && install -D /bin/busybox /opt/kubetrain/busybox
# For images that lack them. NumPy alone is built for one Python at a time.
RUN for python in 3.10 3.11 3.12 3.13 3.14; do pip download --no-cache-dir --no-deps --only-binary :all: \
      --python-version $python --dest /opt/kubetrain/numpy/$python numpy || exit; done \
    && pip download --no-cache-dir --no-deps --only-binary :all: --python-version 3.10 --dest /opt/kubetrain/pip pip
COPY --from=requirements /runtime.txt /opt/build/requirements.txt
RUN pip install --no-cache-dir --no-compile --no-deps --only-binary :all: --python-version 3.10 \
      --target /opt/kubetrain/spares -r /opt/build/requirements.txt
# For code that comes from a bucket. It stays in this image.
COPY --from=requirements /s3.txt /opt/build/s3.txt
RUN pip install --no-cache-dir -r /opt/build/s3.txt
COPY --from=wheel /wheel /opt/build/wheel
RUN pip install --no-cache-dir --no-deps --target /opt/kubetrain/python /opt/build/wheel/*.whl \
    && cd /opt/kubetrain/python && rm -r bin kubetrain_operator
COPY trainer/kubetrain/boot/start.sh /opt/kubetrain/
ENV PYTHONPATH=/opt/kubetrain/python
USER 65532:65532


FROM ${TRAINER_BASE} AS torch
# torch.compile needs a compiler at run time, for GPUs too. Without the verbs library, NCCL leaves RDMA devices unused.
RUN apt-get update && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /kubetrain/home kubetrain \
    && install -d -o kubetrain -g kubetrain /kubetrain/home /kubetrain/work
# torch's Linux wheel brings its own CUDA libraries. It has a layer to itself, as it is large and seldom changes.
COPY constraints.txt /opt/build/
# To pick the CUDA release, give PyTorch's package index for it. The default wheel has CUDA 13, and needs driver 580.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -r /opt/build/constraints.txt


FROM torch AS trainer
COPY --from=requirements /trainer.txt /opt/build/requirements.txt
RUN pip install --no-cache-dir -c /opt/build/constraints.txt -r /opt/build/requirements.txt
COPY --from=wheel /wheel /opt/build/wheel
RUN pip install --no-cache-dir --no-deps /opt/build/wheel/*.whl
# The driver comes from the node. Some clusters mount it under /usr/local/nvidia and leave it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 65532:65532
WORKDIR /kubetrain/work
CMD ["kubetrain", "--help"]
