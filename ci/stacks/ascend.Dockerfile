# docker build -f ci/stacks/ascend.Dockerfile -t galley:ascend .
# For A3, add: --build-arg TAG=v0.23.0-a3
ARG TAG=v0.23.0
FROM quay.io/ascend/vllm-ascend:${TAG}
SHELL ["/bin/bash", "-c"]
RUN apt-get update \
 && apt-get install -y --no-install-recommends gawk patch \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/hatch && /opt/hatch/bin/pip install --no-cache-dir hatch==1.18.2 \
 && ln -s /opt/hatch/bin/hatch /usr/local/bin/hatch \
 && python3 -m venv --system-site-packages /opt/stack
ENV PATH=/opt/stack/bin:$PATH GALLEY_STACK=ascend HATCH_ENV_TYPE_VIRTUAL_PATH=/opt/stack

WORKDIR /galley
COPY ci/stacks ci/stacks
RUN MINDSPEED_DIR=/opt/MindSpeed PIP_NO_CACHE_DIR=1 ci/stacks/install-ascend
RUN source /usr/local/Ascend/ascend-toolkit/set_env.sh \
 && PIP_NO_CACHE_DIR=1 ci/stacks/install-fla-npu
COPY . .
# A build has no driver, so torch must not load torch_npu.
RUN for package in runtime models/*/; do pip install --no-cache-dir --no-deps -e "$package" || exit; done \
 && hatch run galley recipes list \
 && TORCH_DEVICE_BACKEND_AUTOLOAD=0 python ci/stacks/check_data.py
