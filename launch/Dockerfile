# From the checkout's root:  docker build -f launch/Dockerfile -t vpntk .
#   docker run --gpus all --user "$(id -u):$(id -g)" -v "$PWD/data:/data" vpntk embed shards --out release --epsilon 1
# The arguments are vpntk's. torchrun starts one rank for each GPU, or RANKS of them (-e RANKS=2 on a CPU).
# PyTorch's wheels bring CUDA and NCCL, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim-trixie

# Triton and torch.compile build small programs at run time. Debian keeps only the newest version of each package.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/vpntk
COPY pyproject.toml README.md ./
COPY kernels kernels
COPY shards shards
COPY vpntk_dist vpntk_dist
# Such as --build-arg EXTRAS=remote,deepspeed
ARG EXTRAS=remote
RUN pip install --no-cache-dir "/opt/vpntk[${EXTRAS}]" \
    && useradd --uid 1000 --no-create-home vpntk
COPY launch launch

# The register of ledgers must outlast the container, or a spent budget is forgotten. So home is on the volume,
# with the downloaded weights and the compiled kernels. PyTorch asks for a user's name, which a --user may lack.
ENV HOME=/data/.vpntk-home USER=vpntk
# By default, torch.compile keeps its code in the temporary folder, which goes with the container.
ENV TORCHINDUCTOR_CACHE_DIR=/data/.vpntk-home/.cache/torchinductor
RUN install --directory --owner 1000 /data
WORKDIR /data
USER 1000
ENTRYPOINT ["/opt/vpntk/launch/one-node.sh"]
CMD ["doctor"]
