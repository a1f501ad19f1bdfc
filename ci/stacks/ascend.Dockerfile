# docker build -f ci/stacks/ascend.Dockerfile -t galley:ascend .
# For A3, add: --build-arg TAG=v0.23.0-a3
ARG TAG=v0.23.0
FROM quay.io/ascend/vllm-ascend:${TAG}
RUN python3 -m venv /opt/hatch && /opt/hatch/bin/pip install --no-cache-dir hatch==1.18.2 \
 && ln -s /opt/hatch/bin/hatch /usr/local/bin/hatch \
 && python3 -m venv --system-site-packages /opt/stack
ENV PATH=/opt/stack/bin:$PATH GALLEY_STACK=ascend HATCH_ENV_TYPE_VIRTUAL_PATH=/opt/stack

WORKDIR /galley
COPY . .
RUN MINDSPEED_DIR=/opt/MindSpeed PIP_NO_CACHE_DIR=1 ci/stacks/install-ascend \
 && hatch run galley recipes list
