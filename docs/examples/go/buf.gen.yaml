version: v2
# The protos name no Go package, so that the stubs can live in any module.
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/anabranch/gen
plugins:
  - local: [go, tool, protoc-gen-go]
    out: gen
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: gen
    opt: paths=source_relative
