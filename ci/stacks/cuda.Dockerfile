# docker build -f ci/stacks/cuda.Dockerfile -t galley:cuda .
# The wheels bring CUDA's libraries; the toolkit is for the kernels that vLLM compiles as it starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04
# Without libibverbs and its providers, NCCL falls back to TCP between nodes and does not warn.
RUN apt-get update \
 && apt-get install -y --no-install-recommends git python3-dev python3-venv wget \
    libibverbs1 ibverbs-providers ibverbs-utils \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/hatch && /opt/hatch/bin/pip install --no-cache-dir hatch==1.18.2 \
 && ln -s /opt/hatch/bin/hatch /usr/local/bin/hatch && python3 -m venv /opt/stack
ENV PATH=/opt/stack/bin:$PATH GALLEY_STACK=cuda HATCH_ENV_TYPE_VIRTUAL_PATH=/opt/stack

WORKDIR /galley
COPY ci/stacks/cuda.txt ci/stacks/
RUN pip install --no-cache-dir -r ci/stacks/cuda.txt
# Otherwise each new pod downloads and compiles FlashInfer's kernels. `vllm download-kernels` runs
# this same command, but vLLM's command line does not start without a GPU, and a build has none.
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels
COPY . .
RUN hatch run galley recipes list && python ci/stacks/check_data.py
