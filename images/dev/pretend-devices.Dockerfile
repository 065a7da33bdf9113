# The device plugin of the pretend GPUs, with the toolkit that it copies to the node.
# hack/images.py fills the context.
ARG BASE
FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY toolkit /toolkit
COPY driver /driver
WORKDIR /driver
# The programs are static, because tests also run them on the node.
RUN cc -O2 -Wall -Werror -shared -fPIC preload.c ledger.c -o /toolkit/libpretend-gpu.so \
    && cc -O2 -Wall -Werror -static nvidia_smi.c ledger.c -o /toolkit/nvidia-smi \
    && cc -O2 -Wall -Werror -static book.c ledger.c -o /toolkit/book

FROM ${BASE}
COPY site-packages device_plugin.py /opt/plugin/
COPY --from=build /toolkit /opt/toolkit
ENV PYTHONPATH=/opt/toolkit
ENTRYPOINT ["python3", "-B", "/opt/plugin/device_plugin.py"]
