# One image for the server and both kinds of worker. From the repository root:
#   docker build -f deployments/Dockerfile -t ckptflow .
FROM python:3.11-slim

# Such as [megatron], for --validate native of the Megatron formats.
ARG EXTRAS=""
RUN --mount=target=/context \
    cp -r /context /tmp/source \
    && pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source${EXTRAS}" \
    && rm -r /tmp/source

# New volumes take their owner from these folders.
RUN useradd --create-home --uid 1000 ckptflow && install -d -o ckptflow /cache /models
USER 1000
WORKDIR /home/ckptflow
# The image has no C compiler, which torch would otherwise call for some products on a GPU.
ENV TORCH_DISABLE_NATIVE_JIT=1 \
    CKPTFLOW_CACHE_DIR=/cache \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/ckptflow/ui \
    PYTHONUNBUFFERED=1
CMD ["ckptflow", "worker", "cpu"]
