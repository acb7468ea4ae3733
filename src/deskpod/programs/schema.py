"""Declares those fields of XLA's `HloProto` that `hlo` reads.

No package of JAX's has classes for it, and XProf, which has descriptors, is a 32 MB wheel that needs a dozen more. XLA
never reuses a field's number, and a test holds each of these against the descriptors inside jaxlib.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is `name=number`, then `:type` unless it is an integer, then `*` if it is repeated.
_MESSAGES = {
    "Dump": "module=1:Module assignment=3:Assignment",
    "Module": "computations=3:Computation* entry=6 schedule=7:Schedule output_sharding=12:Sharding "
    "parameter_shardings=14:Sharding* frames=17:Frames payloads=22:bytes*",
    "Schedule": "sequences=1:Scheduled*",
    "Scheduled": "computation=1 sequence=2:Sequence",
    "Sequence": "instructions=1*",
    "Computation": "instructions=2:Instruction* id=5 root=6",
    "Instruction": "opcode=2:string shape=3:Shape metadata=7:Metadata literal=8:Literal parameter=9 tuple_index=13 "
    "dimensions=14* window=15:Window convolution=16:Convolution channel=26 target=28:string dot=30:Dot id=35 "
    "operands=36* called=38* sharding=40:Sharding config=43:bytes groups=49:Group* pairs=52:Pair* direction=63:string "
    "attributes=68:Attributes device_list=87:DeviceList iota_groups=92:IotaGroups mesh_groups=93:MeshGroups "
    "config_payload=99:Payload gather=33:Gather ragged_dot=90:RaggedDot precision=51:Precision",
    "Precision": "operands=1*",
    "Shape": "element=2 dimensions=3* parts=4:Shape* layout=5:Layout",
    "Layout": "space=8",
    "Literal": "s32=4* s64=5* u32=6* u64=7* f32=8:float* bf16=13:bytes",
    "Metadata": "name=2:string file=3:string line=4 frame=15",
    "Payload": "value=1:bytes id=2",
    "Attributes": "entries=1:Attribute*",
    "Attribute": "key=1:string value=2:string",
    "Window": "dimensions=1:WindowSide*",
    "WindowSide": "size=1 stride=2 padding=3 dilation=5 input_dilation=6",
    "Convolution": "kernel_output=4 kernel_spatial=6* input_spatial=11* output_spatial=12*",
    "Dot": "contracted=1* right_contracted=2* batch=3* right_batch=4*",
    "RaggedDot": "dot=1:Dot right_groups=3*",
    "Gather": "offset=1*",
    "Group": "members=1*",
    "Pair": "source=1 target=2",
    "DeviceList": "groups=1:Group* iota=2:IotaGroups",
    "IotaGroups": "count=1 sides=3* order=4*",
    "MeshGroups": "mesh=1:Mesh axes=2:AxisPart*",
    "Mesh": "axes=1:Axis* ids=2* iota=3:Iota",
    "Axis": "name=1:string size=2",
    "Iota": "sides=1* order=2*",
    "AxisPart": "index=1 part=2:Part",
    "Part": "before=1 size=2",
    "Sharding": "kind=1 tiles=3* ids=4* parts=5:Sharding* sides=9* order=10* last_kinds=8* named=14:NamedSharding",
    "NamedSharding": "mesh=2:Mesh dimensions=3:DimensionSharding* manual=7:AxisPart*",
    "DimensionSharding": "axes=1:AxisPart*",
    "Frames": "files=1:string* functions=2:string* places=3:Place* frames=4:Frame*",
    "Place": "file=1 function=2 line=3 column=4 end_line=5 end_column=6",
    "Frame": "place=1 parent=2",
    "Assignment": "buffers=1:Buffer* allocations=3:Allocation* traces=4:Trace*",
    "Buffer": "id=1 size=2 value=3:Value",
    "Value": "index=3* instruction=4",
    "Allocation": "size=2 is_thread_local=3 is_parameter=5 parameter=6 is_result=7 space=8 members=9:Member* "
    "parameter_index=10* is_constant=12",
    "Member": "buffer=1 offset=2 size=3",
    "Trace": "events=1:Event*",
    "Event": "kind=1 buffer=2",
}
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"": _Field.TYPE_INT64, "float": _Field.TYPE_FLOAT, "string": _Field.TYPE_STRING, "bytes": _Field.TYPE_BYTES}


@functools.cache
def dump_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="deskpod_hlo.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            numbered, _, kind = text.rstrip("*").partition(":")
            field_name, _, number = numbered.partition("=")
            message.field.add(
                name=field_name,
                number=int(number),
                label=_Field.LABEL_REPEATED if text.endswith("*") else _Field.LABEL_OPTIONAL,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Dump"))
